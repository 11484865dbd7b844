"""What a kernel's code sets for its whole process, kept from the harness and from other kernels.

A kernel is checked in a process of its own, but the harness judges in that process too, and kernels that are timed side
by side must share one. So torch's settings, the import path and the kernel's own modules are swapped in round its code.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

from moeverify.child.loading import home_of
from moeverify.child.source_watch import watching_sources

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class _TorchSettings:
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    autocast: tuple[bool, ...] = (False, False)
    flushes_subnormals: bool = False

    @staticmethod
    def current() -> "_TorchSettings":
        try:
            device = torch.get_default_device()
        except AttributeError:  # torch 2.9 raises once the default has been set to None.
            device = torch.device("cpu")
        return _TorchSettings(
            torch.get_default_dtype(),
            None if device.type == "cpu" else device,
            tuple(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)),
            # torch cannot be asked, but the setting is the processor's, and Python's arithmetic obeys it too.
            sys.float_info.min / 2 == 0,
        )

    def apply(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_default_device(self.device)
        torch.set_flush_denormal(self.flushes_subnormals)
        for device, is_on in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, is_on)


class _Imports:
    """Two checkouts of one project have the same names for other modules. Installed libraries stay shared."""

    def __init__(self) -> None:
        self._home: Path | None = None
        self._common_path: list[str] = []
        self._common_modules: set[str] = set()
        self._set_aside: dict[Path, tuple[list[str], dict[str, ModuleType]]] = {}

    def move_to(self, home: Path) -> None:
        if self._home is None:
            self._common_path, self._common_modules = list(sys.path), set(sys.modules)
        elif self._home == home:
            return
        else:
            self._set_aside[self._home] = list(sys.path), {name: sys.modules.pop(name) for name in self._own_modules()}
        sys.path[:], modules = self._set_aside.pop(home, ([str(home), *self._common_path], {}))
        sys.modules.update(modules)
        self._home = home

    def _own_modules(self) -> list[str]:
        folders = {self._home, *(Path(entry).resolve() for entry in sys.path if entry not in self._common_path)}
        new = [name for name in sys.modules if name not in self._common_modules]
        packages = {name for name in new if "." not in name and folders & _folders_holding(sys.modules[name])}
        return [name for name in new if name.partition(".")[0] in packages]


def _folders_holding(module: ModuleType) -> set[Path]:
    spec = getattr(module, "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec else ()
    return {Path(place).parent.resolve() for place in places if place}


_settings: dict[str, _TorchSettings] = {}
_imports = _Imports()


@contextmanager
def state_of(spec: str) -> Iterator[None]:
    """Inside, the process is as this kernel's code last left it."""
    if home := home_of(spec):
        _imports.move_to(home)
    _settings.get(spec, _TorchSettings()).apply()
    try:
        with watching_sources():
            yield
    finally:
        _settings[spec] = _TorchSettings.current()
        _TorchSettings().apply()
