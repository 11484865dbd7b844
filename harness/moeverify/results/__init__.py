"""Results, and the run folder that stores them. Nothing here imports torch."""
