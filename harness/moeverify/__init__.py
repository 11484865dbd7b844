"""Checks Mixture-of-Experts GPU kernels against pure-PyTorch references.

The public Python interface is `kernel`. Every submodule is internal.
"""

from moeverify.declaration import kernel

__all__ = ["kernel"]
__version__ = "0.1.0"
