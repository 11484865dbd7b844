"""One call's arguments and output, to and from the files of a bundle."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from moeverify.execution.given import Given
from moeverify.memory import Geometry
from moeverify.results.bundle import CAPTURED, Bundle

_OUTPUT = "returned."
# Whatever memory the original spanned, a replay has to allocate.
_MOST_SPAN = 1 << 38


@dataclass(frozen=True)
class CapturedCall:
    op: str | None
    arguments: dict[str, Any]
    geometries: dict[str, Geometry]
    # Empty if the call never returned.
    output: list[Tensor]

    def given(self) -> Given:
        return Given.of(self.arguments, self.op, self.geometries)

    def stored(self) -> tuple[dict[str, Any], bytes]:
        """Its part of the manifest, and its tensors."""
        tensors = {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}
        scalars = {name: value for name, value in self.arguments.items() if name not in tensors}
        tensors |= {f"{_OUTPUT}{index}": tensor for index, tensor in enumerate(self.output)}
        described = {
            "op": self.op,
            "scalars": scalars,
            "dtypes": {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()},
            "geometries": {name: asdict(geometry) for name, geometry in self.geometries.items()},
        }
        return described, as_safetensors(tensors)


def read_capture(bundle: Bundle, device: str) -> CapturedCall:
    from safetensors import SafetensorError
    from safetensors.torch import load

    described, stored = bundle.manifest.capture or {}, bundle.read(CAPTURED)
    try:
        tensors = {
            name: t.view(getattr(torch, described["dtypes"][name])).to(device) for name, t in load(stored).items()
        }
        output = [tensors.pop(name) for name in sorted(tensors) if name.startswith(_OUTPUT)]
        geometries = {name: _geometry(tensors[name], **found) for name, found in described["geometries"].items()}
        scalars = {name: tuple(v) if isinstance(v, list) else v for name, v in described["scalars"].items()}
        op = None if described["op"] is None else str(described["op"])
        return CapturedCall(op, {**scalars, **tensors}, geometries, output)
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise bundle.damaged(f"its captured call cannot be read ({error!r})") from None


def as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    """One-byte floats are stored as bytes, since not every version of the format has every flavour."""
    from safetensors.torch import save

    plain = {
        name: t.view(torch.uint8) if t.is_floating_point() and t.itemsize == 1 else t for name, t in tensors.items()
    }
    return save({name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in plain.items()})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _geometry(tensor: Tensor, strides: list[int], offset: int) -> Geometry:
    span = offset + sum(size * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if not all(isinstance(number, int) and number >= 0 for number in (*strides, offset)) or span > _MOST_SPAN:
        raise ValueError(f"impossible strides {strides}")
    return Geometry(tuple(strides), offset)
