"""Searching a kernel's configs for the fastest one that is right."""
