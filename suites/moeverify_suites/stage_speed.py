"""Times the built-in A8W4 stages beside `matmul_ogs` of triton_kernels, on a Hopper GPU.

    python -m moeverify_suites.stage_speed [MODEL]...

The peer is as vLLM 0.36 vendors it. It gets bf16 activations, and weights in its own layout, both made beforehand. Both
sides fuse SwiGLU and write bf16 in stage 1, and gate and sum in stage 2. Each side has the better of two settings: ours
of the sort block, and the peer's of the warps that its scales are laid out for.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from moeverify.bench.sampling import Launch, sample
from moeverify.bench.stopwatch import DeviceStopwatch
from moeverify.cases.layers import Layer
from moeverify.records.rounds import typical
from moeverify_kernels.quantize import moe_quantize
from moeverify_kernels.stage1 import moe_stage1
from moeverify_kernels.stage2 import moe_stage2
from moeverify_references.formats import FORMAT_OF_DTYPE
from moeverify_references.mx import dequantize
from moeverify_references.routing import sort_routes

MODELS = {
    "DeepSeek-V4": Layer(7168, 512, 384, 6),
    "GPT-OSS-120B": Layer(2880, 2880, 128, 4),
    "Qwen3-235B": Layer(4096, 1536, 128, 8),
    "Qwen3-Next": Layer(2048, 512, 512, 10),
    "Mixtral-8x7B": Layer(4096, 7168, 8, 2),
    # The tiles were chosen without these.
    "Kimi-K3": Layer(3584, 512, 896, 16),
    "GLM-4.5": Layer(5120, 1536, 160, 8),
}
TOKENS = (32, 512, 8192)

_SWIGLU_SLOPE, _SWIGLU_LIMIT = 1.702, 7.0
_SECONDS = 0.05
# A few roundings to bf16.
_MOST_DIFFERENCE = 0.01


class Stage:
    """One stage's operands, and the ways to launch it."""

    def __init__(self, number: int, layer: Layer, tokens: int) -> None:
        self._number, self._layer, self._tokens = number, layer, tokens
        torch.manual_seed(0)
        logits = torch.rand(tokens, layer.experts, device="cuda")
        self._peers_routing = _peer("routing").routing_torch(logits, layer.top_k)
        gates, ids = logits.topk(layer.top_k)
        self._ids, order = ids.sort()
        self._gates = gates.softmax(-1).gather(1, order)
        rows, depth = (2 * layer.inter_dim, layer.model_dim) if number == 1 else (layer.model_dim, layer.inter_dim)
        shape = (tokens,) if number == 1 else (tokens, layer.top_k)
        values = torch.randn(*shape, depth, device="cuda", dtype=torch.bfloat16)
        self._a, self._a_scale = (part.view(*shape, -1) for part in moe_quantize(values.view(-1, depth)))
        self._w = torch.randint(256, (layer.experts, rows, depth // 2), device="cuda", dtype=torch.uint8)
        self._w_scale = torch.randint(117, 122, (layer.experts, rows, depth // 32), device="cuda", dtype=torch.uint8)

    @property
    def sort_blocks(self) -> list[int]:
        least = self._layer.sort_block(self._tokens)
        return sorted({least, min(2 * least, 128)})

    def ours(self, sort_block: int, config: dict[str, int] | None = None) -> Launch:
        ids, layer, operands = self._ids.int(), self._layer, (self._a, self._a_scale, self._w, self._w_scale)
        routes = sort_routes(ids, self._gates, layer.experts, sort_block)
        if self._number == 2:
            return partial(moe_stage2, *operands, ids, *routes, sort_block, config=config)
        shaping = ("swiglu", _SWIGLU_LIMIT)
        return partial(
            moe_stage1, *operands, *routes, layer.top_k, sort_block, *shaping, requantize=False, config=config
        )

    def peers(self, warps: int) -> Launch:
        ogs, (routing, gather, scatter) = _peer("matmul_ogs"), self._peers_routing
        a = dequantize(self._a, self._a_scale, FORMAT_OF_DTYPE[self._a.dtype]).bfloat16().flatten(0, -2)
        w, w_scale = self._in_peers_layout(warps)
        ogs.update_opt_flags_constraints({"split_k": 1})
        multiply = partial(ogs.matmul_ogs, precision_config=ogs.PrecisionConfig(weight_scale=w_scale))
        if self._number == 2:
            return partial(multiply, a[gather.src_indx], w, None, routing, None, scatter, gammas=routing.gate_scal)
        function = ogs.FnSpecs("swiglu", _peer("swiglu").swiglu_fn, ("alpha", "limit"))
        swiglu = ogs.FusedActivation(function, (_SWIGLU_SLOPE, _SWIGLU_LIMIT), 2)
        return partial(multiply, a, w, None, routing, gather, fused_activation=swiglu)

    def in_order_of_routes(self, peers_output: Any) -> Any:
        return peers_output[self._peers_routing[1].dst_indx] if self._number == 1 else peers_output

    def _in_peers_layout(self, warps: int) -> tuple[Any, Any]:
        tensors, layouts = _peer("tensor"), _peer("tensor_details.layout")
        w, w_scale = self._w, torch.nn.functional.pad(self._w_scale, (0, -self._w_scale.shape[-1] % 4))
        if self._number == 1:  # Its gate and up rows alternate.
            w, w_scale = (part.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for part in (w, w_scale))
        values, scales = tensors.wrap_torch_tensor(w.mT, dtype=tensors.FP4), tensors.wrap_torch_tensor(w_scale.mT)
        return (
            tensors.convert_layout(values, layouts.HopperMXValueLayout, mx_axis=1),
            tensors.convert_layout(scales, layouts.HopperMXScaleLayout, mx_axis=1, num_warps=warps),
        )


def _peer(module: str) -> Any:
    return import_module(f"triton_kernels.{module}")


def difference(output: Any, other: Any) -> float:
    """As a share of the other's norm."""
    flat: Tensor = other.float().flatten()
    return float((output.float().flatten() - flat).norm() / flat.norm())


def microseconds(stopwatch: DeviceStopwatch, launches: Sequence[Launch]) -> list[float]:
    contenders = [partial(stopwatch.measure, stopwatch.captured(launch)) for launch in launches]
    return [typical(rounds) for rounds in sample(contenders, stopwatch.now, _SECONDS)]


def _race(stopwatch: DeviceStopwatch, number: int, layer: Layer, tokens: int) -> tuple[float, float]:
    stage = Stage(number, layer, tokens)
    ours, peers = [stage.ours(block) for block in stage.sort_blocks], [stage.peers(warps) for warps in (4, 8)]
    expected = stage.in_order_of_routes(peers[0]())
    if not all(difference(launch(), expected) < _MOST_DIFFERENCE for launch in ours):
        raise SystemExit(f"the two sides disagree on stage {number} of {layer}, at {tokens} tokens")
    times = microseconds(stopwatch, [*ours, *peers])
    return min(times[: len(ours)]), min(times[len(ours) :])


def main(models: Sequence[str]) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this times kernels on a GPU, and there is none")
    stopwatch, ratios = DeviceStopwatch(), []
    print(f"{torch.cuda.get_device_name()}: for each stage, our µs, the peer's, and the ratio")
    for name in models or MODELS:
        for tokens in TOKENS:
            times = [_race(stopwatch, number, MODELS[name], tokens) for number in (1, 2)]
            ratios += [peer / own for own, peer in times]
            cells = (f"{own:.0f}, {peer:.0f}, {peer / own:.2f}" for own, peer in times)
            print(f"| {name} | {tokens} | {' | '.join(cells)} |", flush=True)
    print(f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
