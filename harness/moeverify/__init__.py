"""Checks Mixture-of-Experts GPU kernels against pure-PyTorch references.

The public Python interface is `kernel`, `as_test`, `verify` and `capture`. Every submodule is internal.
"""

from moeverify.api import Verdict, as_test, capture, verify
from moeverify.declaration import kernel

__all__ = ["Verdict", "as_test", "capture", "kernel", "verify"]
__version__ = "0.1.0"
