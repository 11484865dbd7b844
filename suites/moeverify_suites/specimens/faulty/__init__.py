"""Kernels with one fault each. The catalogue says what it is."""
