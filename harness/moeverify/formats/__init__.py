"""The number formats of operands. An op names a format for each of its slots, and knows nothing else of it.

A `Format` is plain data, so that cases can be planned without torch. Its `operand_type` is the `Operand` that decodes
and encodes its tensors and lists its typical faults. `quantizer` is how a result is rounded into a format, and
`layouts` has the storage orders that a kernel may declare. docs/development.md says how to add a format.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    # The subclass of Operand, as "module:name".
    operand_type: str
    # The names in torch of the dtypes that may hold the values, and the scales if there are any.
    dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...] = ()
    # Of one element, with its share of a scale.
    bits: float
    # How many elements are packed into one entry of the values.
    packing: int = 1
    # The rows and columns that share a scale. None stands for a whole row.
    block: tuple[int, int | None] = (1, None)
    # After how many terms at most a kernel must move its sum from an FP8 instruction's accumulator to fp32.
    promoted_every: int | None = None
    # Whether a case may ask for it as `w_format`, in place of the op's own. Its Operand must then have `encode`.
    is_selectable: bool = False

    def __post_init__(self) -> None:
        if self.is_fp8 and self.promoted_every is None:
            raise ValueError(f"{self.name} has FP8 elements, so it must say how often their sums are promoted")

    @property
    def is_fp8(self) -> bool:
        return self.dtypes[0].startswith("float8")

    def names(self, operand: str) -> tuple[str, ...]:
        """Of the arguments that hold an operand: its values, and then its scales."""
        return (operand, f"{operand}_scale") if self.scale_dtypes else (operand,)

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """Of those arguments, for an operand of this logical shape."""
        *outer, rows, width = shape
        values = (*outer, rows, width // self.packing)
        scales = (*outer, math.ceil(rows / self.block[0]), math.ceil(width / (self.block[1] or width)))
        return (values, scales) if self.scale_dtypes else (values,)

    def nbytes(self, elements: int) -> int:
        return int(elements * self.bits) // 8


MX_BLOCK = 32
_FLOATS, _MX = "moeverify.formats.operand:FloatOperand", "moeverify.formats.mx:MxOperand"
_E8M0 = ("uint8", "float8_e8m0fnu")

_ENTRIES = (
    Format(name="bf16", operand_type=_FLOATS, dtypes=("bfloat16",), bits=16),
    Format(name="fp16", operand_type=_FLOATS, dtypes=("float16",), bits=16),
    Format(name="fp32", operand_type=_FLOATS, dtypes=("float32",), bits=32),
    Format(
        name="mxfp8",
        operand_type=_MX,
        dtypes=("float8_e4m3fn", "float8_e4m3fnuz"),
        scale_dtypes=_E8M0,
        bits=8 + 8 / MX_BLOCK,
        block=(1, MX_BLOCK),
        # Each block has its own scale, which is applied to its sum in fp32.
        promoted_every=MX_BLOCK,
    ),
    Format(
        name="mxfp4",
        operand_type=_MX,
        dtypes=("uint8", "float4_e2m1fn_x2"),
        scale_dtypes=_E8M0,
        bits=4 + 8 / MX_BLOCK,
        packing=2,
        block=(1, MX_BLOCK),
    ),
    # Stage 2's buffer of routes in MXFP8. Each row ends with its own scales, one for 8 elements.
    Format(name="route_out", operand_type="moeverify.formats.mx:RouteOutOperand", dtypes=("uint8",), bits=9),
)
FORMATS = {entry.name: entry for entry in _ENTRIES}
SELECTABLE = tuple(entry.name for entry in _ENTRIES if entry.is_selectable)
