"""Small kernels with known answers. They show that the simulator reads this Triton's output rightly."""

import torch
import triton
import triton.language as tl

from moeverify.hooks.observer import Observer, observing
from moeverify.hooks.probing import failures_of
from moeverify.outcome import Finding, Status


def failures() -> list[str]:
    return list(failures_of(_arguments_and_grid, _product, _bounds))


@triton.jit
def _label(out: tl.tensor, narrow: tl.tensor, wide: tl.tensor, factor: tl.tensor) -> None:
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    places = ((z * tl.num_programs(1) + y) * tl.num_programs(0) + x) * 512 + tl.arange(0, 512)
    tl.store(out + places, places * factor + narrow + (wide >> 32))


def _arguments_and_grid() -> bool:
    out = torch.empty(24 * 512)
    _label[(2, 3, 4)](out, -5, 7 << 32, 0.5)
    return torch.equal(out, torch.arange(len(out)) * 0.5 + 2)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, out: tl.tensor, depth: tl.tensor) -> None:
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    sums = tl.zeros((32, 32), tl.float32)
    for k in range(0, depth, 32):
        left = tl.load(a + rows * depth + k + columns, mask=k + columns < depth, other=0)
        sums = tl.dot(left, tl.load(b + (k + rows) * 32 + columns, mask=k + rows < depth, other=0), sums)
    tl.store(out + rows * 32 + columns, sums - tl.max(sums, axis=1, keep_dims=True))


def _product() -> bool:
    """It passes through LDS, waits, barriers, masked loads, matrix instructions and a reduction across lanes."""
    a, b = (torch.arange(32.0 * 80) % 13 - 6).reshape(32, 80), (torch.arange(80.0 * 32) % 11 - 5).reshape(80, 32)
    out, observer = torch.empty(32, 32), Observer()
    with observing(observer):
        _multiply[(1,)](a.bfloat16(), b.bfloat16(), out, 80)
    if not (matrix_flops := observer.counters[0][1].matrix_flops):
        raise Finding(Status.INVALID, f"Triton {triton.__version__} uses no matrix cores on this target. Upgrade it")
    is_right = torch.equal(out, a @ b - (a @ b).amax(1, keepdim=True))
    return is_right and not observer.hazards and matrix_flops >= 2 * 32 * 32 * 80


def _bounds() -> bool:
    try:
        _label[(2, 3, 4)](torch.empty(24 * 512 - 1), -5, 7 << 32, 0.5)
    except Finding as finding:
        return finding.status is Status.MEMORY
    return False
