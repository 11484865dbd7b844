"""Operands in any format, and their product, in fp32 PyTorch. It shares no code with the harness's formats."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeverify_references import E2M1, E4M3FN, decode_e8m0, encode, quantize
from moeverify_references.formats import FORMAT_OF_DTYPE, decode_pairs, pack_nibbles, unpack_nibbles
from moeverify_suites.specimens.bases.groups import Groups, groups_of_ids

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_EVERY = 1 << 40
_BLOCKS = dict.fromkeys(("mxfp8", "mxe5m2", "mxfp4"), (1, 32))
_BLOCKS |= {"nvfp4": (1, 16), "tensor": (_EVERY, _EVERY), "row": (1, _EVERY), "column": (_EVERY, 1)}


def block_of(name: str) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    word = name.removesuffix(".zp").rpartition(".")[2]
    rows, _, columns = word.partition("x")
    return (1, _EVERY) if name in FLOATS else _BLOCKS.get(word) or (int(rows), int(columns))


@dataclass(frozen=True)
class Stored:
    format: str
    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    global_scale: Tensor | None = None

    def of_expert(self, expert: int) -> "Stored":
        parts = (self.values, self.scale, self.zero, self.global_scale)
        values, *others = (None if part is None else part[expert] for part in parts)
        assert values is not None
        return Stored(self.format, values, *others)

    def elements(self) -> Tensor:
        """As a matrix, less any zero point."""
        values = self.values.flatten(0, -2)
        if self.format.endswith("fp4"):
            return decode_pairs(values).float()
        if not self.format.startswith("uint"):
            return values.float()
        codes, middle = (unpack_nibbles(values), 8) if self.format.startswith("uint4") else (values, 128)
        return codes.float() - (middle if self.zero is None else self._spread(self.zero.float(), codes.shape))

    def scales(self, shape: torch.Size) -> Tensor:
        """One for each element."""
        if self.scale is None:
            return self.values.new_ones((), dtype=torch.float32).expand(shape)
        scale = (decode_e8m0(self.scale) if self.format.startswith("mx") else self.scale).float()
        return self._spread(scale if self.global_scale is None else scale * self.global_scale, shape)

    def decoded(self) -> Tensor:
        elements = self.elements()
        return elements * self.scales(elements.shape)

    def _spread(self, per_block: Tensor, shape: torch.Size) -> Tensor:
        row, column = (
            torch.arange(size, device=per_block.device) // edge
            for size, edge in zip(shape, block_of(self.format), strict=True)
        )
        return per_block.flatten(0, -2)[row][:, column]


@dataclass
class TorchQuantizer:
    # From a block's largest magnitude and the format's.
    scale: Callable[[Tensor, float], Tensor] = lambda amax, largest: amax / largest
    scaled: Callable[[Tensor, Tensor], Tensor] = torch.div
    to_integer: Callable[[Tensor], Tensor] = torch.round

    def __call__(
        self, x: Tensor, a_format: str, fnuz: bool = False, a_global_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        fp8 = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
        dtype = {"e5m2": torch.float8_e5m2, "int8": torch.int8}.get(a_format.partition(".")[0].removeprefix("mx"), fp8)
        fmt = E2M1 if a_format.endswith("fp4") else FORMAT_OF_DTYPE[dtype]
        if a_format.startswith("mx"):
            codes, scales = quantize(x, fmt)
            return codes if fmt == E2M1 else codes.view(dtype), scales
        stored = self.scale(_maxima(x.float().abs(), *block_of(a_format)), fmt.largest)
        if a_global_scale is not None:
            stored = (stored / a_global_scale).clamp(max=E4M3FN.largest).to(torch.float8_e4m3fn)
        scales = Stored(a_format, x, stored, None, a_global_scale).scales(x.shape)
        scaled = torch.where(scales == 0, 0, self.scaled(x.float(), scales)).clamp(-fmt.largest, fmt.largest)
        if fmt == E2M1:
            return pack_nibbles(encode(scaled, E2M1)), stored
        return (self.to_integer(scaled) if dtype == torch.int8 else scaled).to(dtype), stored


def _maxima(sizes: Tensor, height: int, width: int) -> Tensor:
    by_row = torch.stack([block.amax(1) for block in sizes.split(width, 1)], 1)
    if height == 1 or not len(sizes):
        return by_row if height < _EVERY else by_row.new_zeros(1, 1)
    return torch.stack([block.amax(0) for block in by_row.split(height)])


def decoded_product(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return (a * a_scales) @ (w * w_scales).T


@dataclass
class TorchGemm:
    groups: Callable[[Tensor, int], Groups] = groups_of_ids
    read_a: Callable[[Stored], Stored] = lambda a: a
    # From all the weights, those of one expert.
    read_w: Callable[[Stored, int], Stored] = Stored.of_expert
    # From the elements of both operands, and each one's scale.
    product: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = decoded_product
    # From the products, the gates and the bias.
    epilogue: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda products, gates, bias: (products + bias) * gates

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor | None,
        a_global_scale: Tensor | None,
        a_format: str,
        w: Tensor,
        w_scale: Tensor | None,
        w_zero: Tensor | None,
        w_global_scale: Tensor | None,
        w_format: str,
        topk_ids: Tensor,
        topk_weights: Tensor,
        bias: Tensor | None = None,
        doweight: bool = False,
        input_per_route: bool = False,
    ) -> Tensor:
        activations = Stored(a_format, a, a_scale, None, a_global_scale)
        weights = Stored(w_format, w, w_scale, w_zero, w_global_scale)
        y = self.by_route(activations, weights, topk_ids, topk_weights if doweight else None, bias, input_per_route)
        return y.to(FLOATS.get(a_format, torch.bfloat16))

    def by_route(
        self,
        a: Stored,
        w: Stored,
        topk_ids: Tensor,
        gates: Tensor | None = None,
        bias: Tensor | None = None,
        input_per_route: bool = False,
        padding: int = 0,
    ) -> Tensor:
        """[T, top_k, N] in fp32, with zeros for dropped routes."""
        a, (experts, outputs, _) = self.read_a(a), w.values.shape
        rows = a.elements()
        row_scales, used = a.scales(rows.shape), slice(rows.shape[1] - padding)
        y = rows.new_zeros((topk_ids.numel(), outputs))
        gates = rows.new_ones((len(y), 1)) if gates is None else gates.reshape(-1, 1)
        bias = rows.new_zeros((experts, outputs)) if bias is None else bias
        for expert, routes in self.groups(topk_ids, experts):
            own, index = self.read_w(w, expert), routes if input_per_route else routes // topk_ids.shape[1]
            elements = own.elements()
            parts = (rows[index], row_scales[index], elements, own.scales(elements.shape))
            y[routes] = self.epilogue(self.product(*(part[:, used] for part in parts)), gates[routes], bias[expert])
        return y.view(*topk_ids.shape, outputs)


def with_changed(**changes: Callable[[Tensor], Tensor]) -> Callable[[Stored, int], Stored]:
    """A `read_w` that changes some tensors of each expert's weights."""

    def read(weights: Stored, expert: int) -> Stored:
        own = weights.of_expert(expert)
        return replace(own, **{name: change(getattr(own, name)) for name, change in changes.items()})  # type: ignore[arg-type]

    return read
