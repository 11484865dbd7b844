"""What a correct kernel may return, and whether an output is among it. docs/bounds.md has the derivations."""
