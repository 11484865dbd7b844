"""The part of Triton's driver that loads and launches a kernel, and what each end of a launch means for the case."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from types import SimpleNamespace
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime import _allocation
from triton.runtime.jit import JITFunction

from moeverify.architectures import Architecture
from moeverify.hooks.absent_gpu import pose_as
from moeverify.hooks.observer import Observer, active_observer
from moeverify.hooks.patching import wraps_attribute
from moeverify.outcome import NEEDS_GPU, Finding, Status
from moeverify.simulated_gpu import AroundBuilds
from moeverify.simulated_gpu.arguments import Arguments
from moeverify.simulator.launch import Kernel, Launch, run
from moeverify.simulator.outcome import Fault, Outcome, Trap, Unsupported

_INLINE_ASSEMBLY = re.compile(r'\basm [a-z ]*"([^"]*)", "([^"]*)"')
_PTX_REGISTERS = re.compile(r"(?:^|,)[=&+]*[bchlqfd](?:,|$)")
_MOST_THREADS = 1024
# More would outlast the usual timeout even if each did little, and the kernel would be blamed.
_MOST_WAVES = 1 << 19


def install(architecture: Architecture, around_builds: AroundBuilds) -> None:
    driver = pose_as(architecture)
    vars(driver).update(launcher_cls=_Launcher)
    vars(driver.utils).update(
        load_binary=lambda *_: (object(), SimpleNamespace(), 0, 0, _MOST_THREADS), unload_module=lambda module: None
    )

    @wraps_attribute(CompiledKernel, "_init_handles")
    def load(original: Any, compiled: Any) -> None:
        if compiled.module is None:
            _reject_foreign_assembly(compiled.asm["llir"], architecture)
        original(compiled)
        compiled.run.assembly = compiled.asm["amdgcn"]

    @wraps_attribute(JITFunction, "_do_compile")
    def build(original: Any, *args: Any, **kwargs: Any) -> Any:
        with around_builds():
            return original(*args, **kwargs)


def _reject_foreign_assembly(llvm_ir: str, architecture: Architecture) -> None:
    """LLVM only prints a complaint, and builds the kernel without that assembly. Triton then launches it."""
    for text, constraints in _INLINE_ASSEMBLY.findall(llvm_ir):
        if _PTX_REGISTERS.search(constraints):
            raise RuntimeError(f'the inline assembly "{text}" asks for registers that {architecture.name} lacks')


class _Launcher:
    """Triton makes one for each compiled kernel."""

    assembly: str

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata
        self._is_gluon = source.ext != "ttir"

    @cached_property
    def _kernel(self) -> Kernel:
        if self._metadata.num_ctas > 1 or getattr(self._metadata, "tensordesc_meta", None):
            raise Unsupported("a cluster of workgroups, or a tensor descriptor that the host encodes")
        return Kernel(self.assembly, self._metadata.target.arch)

    def __call__(self, x: int, y: int, z: int, stream: Any, *rest: Any) -> None:
        # Before the arguments come the function, two kinds of metadata, and a profiler's two hooks.
        metadata, grid, values = self._metadata, (int(x), int(y), int(z)), rest[5:]
        if min(grid) <= 0:
            return
        observer, outcome = active_observer() or Observer(), Outcome()
        arguments = Arguments(observer)
        for (name, kind), value in zip(self._signature.items(), values, strict=True):
            arguments.add(str(name), kind, value)
        size = getattr(metadata, "global_scratch_size", 0) * prod(grid)
        scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream) if size else None
        arguments.add("Triton's scratch", "*i8", scratch)
        arguments.add("the profiler's scratch", "*i8", None)
        observer.counters.append((metadata.name, outcome.counters))
        try:
            with _as_findings(metadata.name):
                if prod(grid) * metadata.num_warps > _MOST_WAVES:
                    raise Unsupported(f"a launch of over {_MOST_WAVES} waves")
                regions = arguments.regions()
                launch = Launch(grid, metadata.num_warps, metadata.shared, arguments.packed, regions, self._is_gluon)
                run(self._kernel, launch, outcome)
        finally:
            observer.hazards |= outcome.hazards


@contextmanager
def _as_findings(name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        raise Finding(Status.UNSUPPORTED, f"{name} {NEEDS_GPU}: the simulator does not have {refusal}") from None
    except Fault as fault:
        raise Finding(Status.MEMORY, str(fault)) from None
    except Trap as trap:
        raise Finding(Status.CRASHED, str(trap)) from None
    except MemoryError:
        raise
    except Exception as error:
        stack = "".join(traceback.format_exception(error, limit=-3))
        raise Finding(Status.INVALID, f"the simulator failed, which is no fault of the kernel:\n{stack}") from None
