"""Cases as values, and the ways to produce them. Nothing here imports torch."""
