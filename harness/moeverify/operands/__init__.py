"""From a case to tensors, and from tensors to hostile memory."""
