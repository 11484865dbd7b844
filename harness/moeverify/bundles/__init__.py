"""Making bundles, and judging the tensors that users give."""
