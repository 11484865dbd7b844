"""Kernels that are right, each in another permitted way."""
