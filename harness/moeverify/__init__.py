"""Checks Mixture-of-Experts GPU kernels against pure-PyTorch references.

The public Python interface is `kernel`, `verify` and `capture`. Every submodule is internal.
"""

from moeverify.declaration import kernel
from moeverify.real_tensors import Verdict, capture, verify

__all__ = ["Verdict", "capture", "kernel", "verify"]
__version__ = "0.1.0"
