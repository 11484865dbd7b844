"""A launch that every target can build. If it fails, the fault is Triton's and not a kernel's."""

import torch
import triton
import triton.language as tl


def launch() -> None:
    _store_one[(1,)](torch.empty(1))


@triton.jit
def _store_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)
