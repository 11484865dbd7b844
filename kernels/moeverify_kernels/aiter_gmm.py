"""Adapters for aiter's `gmm` family, which takes grouped rows. aiter is imported at the first call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import SIXTEEN_BITS, declared, is_on_amd
from moeverify_kernels.aiter_modules import aiter_alone

# aiter has tuned ones only for AMD. The grid is its persistent kernels'.
_PORTABLE_CONFIG = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_K": 64, "BLOCK_SIZE_N": 64, "GROUP_SIZE": 2, "GRID_DIM": 8}


def _call(name: str, *operands: Tensor, **options: Any) -> Tensor:
    config = {key: size for key, size in _PORTABLE_CONFIG.items() if (name, key) != ("nptgmm", "GRID_DIM")}
    options.setdefault("preferred_element_type", operands[0].dtype)
    result: Tensor = getattr(aiter_alone("gmm", ""), name)(*operands, config=None if is_on_amd() else config, **options)
    return result


@declared("gemm", operand_formats=SIXTEEN_BITS)
def gmm(a: Tensor, w: Tensor, group_sizes: Tensor) -> Tensor:
    return _call("gmm", a, w.mT, group_sizes)


# It refuses square weights, whose layout it cannot tell.
@declared("dgrad", operand_formats=SIXTEEN_BITS[:1], pinned={"N": [24, 96, 200]})
def gmm_dgrad(grad: Tensor, weight: Tensor, group_sizes: Tensor, out: Tensor) -> None:
    _call("gmm", grad, weight, group_sizes, existing_out=out, work_stealing=True)


def _tgmm(name: str) -> Callable[..., Any]:
    @declared("wgrad", operand_formats=SIXTEEN_BITS[:1])
    def adapter(grad: Tensor, input: Tensor, group_sizes: Tensor, bias_grad: bool) -> Tensor | tuple[Tensor, Tensor]:
        db = grad.new_empty((len(group_sizes), grad.shape[1]), dtype=torch.float32) if bias_grad else None
        dw = _call(name, grad.T, input, group_sizes, bias_grad=db)
        return dw if db is None else (dw, db)

    return adapter


def _tgmm_accumulate(name: str) -> Callable[..., None]:
    @declared("wgrad", operand_formats=SIXTEEN_BITS[:1], out_holds="addend")
    def adapter(grad: Tensor, input: Tensor, group_sizes: Tensor, out: Tensor) -> None:
        _call(name, grad.T, input, group_sizes, existing_out=out, accumulate=True)

    return adapter


ptgmm, nptgmm = _tgmm("ptgmm"), _tgmm("nptgmm")
ptgmm_accumulate, nptgmm_accumulate = _tgmm_accumulate("ptgmm"), _tgmm_accumulate("nptgmm")
