"""What the simulator needs to know of each architecture."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes


@dataclass(frozen=True)
class Chip:
    name: str
    lanes: int
    # What `fp8` and `bf8` mean in an opcode.
    fp8: Any
    bf8: Any

    @property
    def is_gfx9(self) -> bool:
        return self.name.startswith("gfx9")

    def minifloat(self, name: str) -> Any:
        return {"fp8": self.fp8, "bf8": self.bf8, "fp4": ml_dtypes.float4_e2m1fn}[name]


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx942", 64, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
        Chip("gfx950", 64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        Chip("gfx1250", 32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    )
}
