"""A stand-in for ROCm's aiter, in plain PyTorch. It holds callers to the documented signatures and layouts."""
