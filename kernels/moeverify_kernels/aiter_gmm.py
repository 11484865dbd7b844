"""Adapters for aiter's `gmm` family, which takes grouped rows. aiter is imported at the first call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeverify_kernels.adapting import SIXTEEN_BITS, compute_units, declared, is_on_amd
from moeverify_kernels.aiter_modules import aiter_alone

# aiter has its own only for AMD's architectures.
_OTHER_TILES = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_K": 64, "BLOCK_SIZE_N": 64, "GROUP_SIZE": 2}


def _call(name: str, *operands: Tensor, **options: Any) -> Tensor:
    module = aiter_alone("gmm", "")
    config = module.get_config(name, 0, 0, 0, 0, options.get("accumulate", False)) if is_on_amd() else _OTHER_TILES
    config = config if name == "nptgmm" else {**config, "GRID_DIM": compute_units()}
    result: Tensor = getattr(module, name)(
        *operands, preferred_element_type=operands[0].dtype, config=config, **options
    )
    return result


@declared("gemm", operand_formats=SIXTEEN_BITS)
def gmm(a: Tensor, w: Tensor, group_sizes: Tensor) -> Tensor:
    return _call("gmm", a, w.mT, group_sizes)


# It refuses square weights, whose layout it cannot tell.
@declared("dgrad", operand_formats=SIXTEEN_BITS[:1], pinned={"N": [24, 96, 200]})
def gmm_dgrad(grad: Tensor, weight: Tensor, group_sizes: Tensor, out: Tensor) -> None:
    _call("gmm", grad, weight, group_sizes, existing_out=out, work_stealing=True)


# It sums each tile's rows in the operands' dtype.
@declared("wgrad", operand_formats=SIXTEEN_BITS[:1], pinned={"bias_grad": True}, accumulate="output")
def ptgmm_with_bias(grad: Tensor, input: Tensor, group_sizes: Tensor) -> tuple[Tensor, Tensor]:
    db = grad.new_empty((len(group_sizes), grad.shape[1]), dtype=torch.float32)
    return _call("ptgmm", grad.T, input, group_sizes, bias_grad=db), db


def _tgmm(name: str) -> Callable[..., Tensor]:
    @declared("wgrad", operand_formats=SIXTEEN_BITS[:1])
    def adapter(grad: Tensor, input: Tensor, group_sizes: Tensor) -> Tensor:
        return _call(name, grad.T, input, group_sizes)

    return adapter


def _tgmm_accumulate(name: str) -> Callable[..., None]:
    @declared("wgrad", operand_formats=SIXTEEN_BITS[:1], out_holds="addend")
    def adapter(grad: Tensor, input: Tensor, group_sizes: Tensor, out: Tensor) -> None:
        _call(name, grad.T, input, group_sizes, existing_out=out, accumulate=True)

    return adapter


ptgmm, nptgmm = _tgmm("ptgmm"), _tgmm("nptgmm")
ptgmm_accumulate, nptgmm_accumulate = _tgmm_accumulate("ptgmm"), _tgmm_accumulate("nptgmm")
