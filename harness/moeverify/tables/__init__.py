"""Reading the CSV tables of aiter. Nothing here imports torch."""
