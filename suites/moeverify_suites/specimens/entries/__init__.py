"""The parts of the catalogue. None imports torch or triton."""
