"""Pure-PyTorch references for MoE operators: float64, any device, one expert in memory at a time."""

from moeverify_references.activations import Activation
from moeverify_references.combine import gate_grad, reduce
from moeverify_references.data_gradient import dgrad
from moeverify_references.expert_product import dequantize_blocks, gemm
from moeverify_references.formats import E2M1, E4M3FN, E4M3FNUZ, decode, decode_e8m0, encode
from moeverify_references.layer import moe
from moeverify_references.layer_gradients import backward
from moeverify_references.mx import ScaleRule, dequantize, quantize
from moeverify_references.routing import align_routes, sort_routes
from moeverify_references.stages import stage1, stage2
from moeverify_references.top_k import router
from moeverify_references.weight_gradient import wgrad

__all__ = [
    "E2M1",
    "E4M3FN",
    "E4M3FNUZ",
    "Activation",
    "ScaleRule",
    "align_routes",
    "backward",
    "decode",
    "decode_e8m0",
    "dequantize",
    "dequantize_blocks",
    "dgrad",
    "encode",
    "gate_grad",
    "gemm",
    "moe",
    "quantize",
    "reduce",
    "router",
    "sort_routes",
    "stage1",
    "stage2",
    "wgrad",
]
