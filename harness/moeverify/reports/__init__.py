"""A run as people and tools read it. Nothing here imports torch."""
