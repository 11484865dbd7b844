"""Kernels that test the harness: faulty ones that it must catch, and sound ones that it must pass."""
