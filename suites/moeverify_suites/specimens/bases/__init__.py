"""Sound implementations with replaceable steps. A specimen is one of these with a step or a constant changed."""
