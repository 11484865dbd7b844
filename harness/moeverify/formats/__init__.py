"""The number formats of operands. An op names a format for each of its slots, and knows nothing else of it.

A `Format` is plain data, so that cases can be planned without torch. Its `operand_type` is the `Operand` that draws and
decodes its tensors and lists its typical faults. `quantizer` is how a result is rounded into a format, and `layouts`
has the storage orders that a kernel may declare. docs/development.md says how to add a format.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from moeverify.errors import UsageError, did_you_mean

Shape = tuple[int, ...]

MX_BLOCK = 32


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    # The subclass of Operand, as "module:name".
    operand_type: str
    # The names in torch of the dtypes that may hold the values, and the scales if there are any.
    dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...] = ()
    # Of one element, with its share of a scale where that counts.
    bits: float
    # How many elements are packed into one entry of the values.
    packing: int = 1
    # The rows and columns that share a scale. None stands for all of a matrix's.
    block: tuple[int | None, int | None] = (1, None)
    # A row's length is a multiple of this.
    step: int = 1
    is_integer: bool = False
    # For unsigned integers, the code that means 0 unless each block has a zero point of its own.
    zero_code: int = 0
    has_zero_points: bool = False
    # Whether one more fp32 scale multiplies a whole matrix.
    has_global_scale: bool = False
    # For FP8 and FP4, after how many terms at most a kernel must move its sum from their instructions' narrow
    # accumulator to fp32. It may be infinite.
    promoted_every: float | None = None
    # How many fp32 roundings its scales may cost one term.
    scale_roundings: int = 0
    # Whether a product sums down its columns, as in the gradients, and not along its rows. See `summed_down`.
    is_summed_down: bool = False

    def __post_init__(self) -> None:
        if self.is_fp8 and self.promoted_every is None:
            raise ValueError(f"{self.name} has FP8 elements, so it must say how often their sums are promoted")

    @property
    def is_fp8(self) -> bool:
        return self.dtypes[0].startswith("float8")

    @property
    def is_quantized(self) -> bool:
        return bool(self.scale_dtypes)

    @property
    def is_mx(self) -> bool:
        return self.scale_dtypes == _E8M0

    @property
    def rows_stand_alone(self) -> bool:
        """Whether a row shares no scale with another."""
        return self.block[0] == 1 and not self.has_global_scale

    @property
    def has_tiled_scales(self) -> bool:
        """Whether some rows share a scale, and others have another."""
        return (self.block[0] or 1) > 1

    def names(self, operand: str) -> tuple[str, ...]:
        """Of the arguments that hold an operand. The values come first, and the scales next."""
        return tuple(operand + suffix for suffix in self.parts)

    @cached_property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """The dtypes of those arguments, by what their names add to the operand's."""
        parts = {
            "": self.dtypes,
            "_scale": self.scale_dtypes,
            "_zero": ("uint8",) if self.has_zero_points else (),
            "_global_scale": ("float32",) if self.has_global_scale else (),
        }
        return {suffix: dtypes for suffix, dtypes in parts.items() if dtypes}

    def shapes(self, shape: Shape, of_experts: bool = False) -> tuple[Shape, ...]:
        """Of those arguments, for an operand of this logical shape. Each expert's weights are a matrix of their own."""
        *outer, rows, width = shape
        blocks = [math.ceil(size / edge) if edge else 1 for size, edge in zip((rows, width), self.block, strict=True)]
        scales = (*(outer if of_experts or self.block[0] else [1] * len(outer)), *blocks)
        shapes = {
            "": (*outer, rows, width // self.packing),
            "_scale": scales,
            "_zero": scales,
            "_global_scale": (math.prod(outer) if of_experts else 1,),
        }
        return tuple(shapes[suffix] for suffix in self.parts)

    def nbytes(self, elements: int) -> int:
        return int(elements * self.bits) // 8


_FLOATS, _MX = "moeverify.formats.operand:FloatOperand", "moeverify.formats.mx:MxOperand"
_E8M0 = ("uint8", "float8_e8m0fnu")
_E4M3, _E2M1 = ("float8_e4m3fn", "float8_e4m3fnuz"), ("uint8", "float4_e2m1fn_x2")
# Each block has its own scale, which is applied to its sum in fp32.
_mx = partial(Format, operand_type=_MX, scale_dtypes=_E8M0, block=(1, MX_BLOCK), step=MX_BLOCK, promoted_every=MX_BLOCK)
_scaled = partial(
    Format, operand_type="moeverify.formats.scaled:ScaledOperand", scale_dtypes=("float32",), bits=8, scale_roundings=1
)

_WHOLE_NAMES = (
    Format(name="bf16", operand_type=_FLOATS, dtypes=("bfloat16",), bits=16),
    Format(name="fp16", operand_type=_FLOATS, dtypes=("float16",), bits=16),
    Format(name="fp32", operand_type=_FLOATS, dtypes=("float32",), bits=32),
    _mx(name="mxfp8", dtypes=_E4M3, bits=8 + 8 / MX_BLOCK),
    _mx(name="mxe5m2", dtypes=("float8_e5m2",), bits=8 + 8 / MX_BLOCK),
    _mx(name="mxfp4", dtypes=_E2M1, bits=4 + 8 / MX_BLOCK, packing=2),
    Format(
        name="nvfp4",
        operand_type="moeverify.formats.scaled:Nvfp4Operand",
        dtypes=_E2M1,
        scale_dtypes=("float8_e4m3fn",),
        bits=4.5,
        packing=2,
        block=(1, 16),
        step=16,
        has_global_scale=True,
        promoted_every=16,
        scale_roundings=2,
    ),
)
# These are named as ELEMENT.BLOCK, and have fp32 scales.
_ELEMENTS = (
    _scaled(name="fp8", dtypes=_E4M3, promoted_every=math.inf),
    _scaled(name="e5m2", dtypes=("float8_e5m2",), promoted_every=math.inf),
    _scaled(name="int8", dtypes=("int8",), is_integer=True),
    _scaled(name="uint8", dtypes=("uint8",), is_integer=True, zero_code=128),
    _scaled(name="uint4", dtypes=("uint8",), is_integer=True, zero_code=8, bits=4, packing=2, step=2),
)
# Stage 2's buffer of routes in MXFP8. Each row ends with its own scales, one for 8 elements. No case can choose it.
_ROUTE_OUT = Format(name="route_out", operand_type="moeverify.formats.mx:RouteOutOperand", dtypes=("uint8",), bits=9)
_NAMED_BLOCKS = {"tensor": (None, None), "row": (1, None), "column": (None, 1)}
_DOWN = " summed down"
_LARGEST_EDGE = 4096


@cache
def format_named(name: str) -> Format:
    if not name.endswith(_DOWN):
        return _ROUTE_OUT if name == _ROUTE_OUT.name else operand_format(name)
    fmt = replace(operand_format(name.removesuffix(_DOWN)), is_summed_down=True)
    if fmt.is_mx:
        return replace(fmt, block=(MX_BLOCK, 1), step=1)
    return replace(fmt, promoted_every=fmt.promoted_every and (fmt.block[0] or math.inf))


def summed_down(name: str) -> str:
    """What to call a format where the summed axis is the last but one. MX blocks always lie along that axis."""
    return name + _DOWN if operand_format(name).is_quantized else name


@cache
def operand_format(name: str) -> Format:
    """One that a user may name."""
    whole, elements = ({entry.name: entry for entry in table} for table in (_WHOLE_NAMES, _ELEMENTS))
    if name in whole:
        return whole[name]
    parts = re.fullmatch(r"(\w+)\.(tensor|row|column|([1-9][0-9]{0,8})x([1-9][0-9]{0,8}))(\.zp)?", name)
    if not parts or parts[1] not in elements:
        guess = did_you_mean(name, [*whole, *(f"{element}.{block}" for element in elements for block in _NAMED_BLOCKS)])
        raise UsageError(
            f"unknown format {name!r}.{guess} Known: {', '.join(whole)}, and ELEMENT.BLOCK, where ELEMENT is one of "
            f"{', '.join(elements)} and BLOCK is tensor, row, column or ROWSxCOLUMNS, as in fp8.128x128"
        )
    element, block = elements[parts[1]], _NAMED_BLOCKS.get(parts[2]) or (int(parts[3]), int(parts[4]))
    if parts[5] and not element.zero_code:
        raise UsageError(f"{name} has zero points, which only unsigned elements take")
    if max(edge or 0 for edge in block) > _LARGEST_EDGE or (block[1] or 0) % element.packing:
        raise UsageError(f"a block of {name} must hold whole bytes, and at most {_LARGEST_EDGE} rows and columns")
    # A kernel must promote its sum wherever a scale changes.
    period = element.promoted_every and (block[1] or math.inf)
    return replace(element, name=name, block=block, has_zero_points=bool(parts[5]), promoted_every=period)


def plain_format(activations: str) -> str:
    """That of a product's result, and of any 16-bit intermediate."""
    return "bf16" if format_named(activations).is_quantized else activations
