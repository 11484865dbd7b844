"""Checks Mixture-of-Experts GPU kernels against pure-PyTorch references.

The public Python interface is `kernel`, `run`, `as_test`, `results`, `verify` and `capture`. Every
submodule is internal.
"""

from moeverify.api import Verdict, as_test, capture, results, run, verify
from moeverify.declaration import kernel

__all__ = ["Verdict", "as_test", "capture", "kernel", "results", "run", "verify"]
__version__ = "0.1.0"
