"""Hooks in Triton that compile each launch, under each of an autotuner's configs, and read what it uses."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from moeverify.architectures import Architecture
from moeverify.child.autotuning import UNUSABLE
from moeverify.child.exceptions import summary
from moeverify.compile.operands import forget_values
from moeverify.hooks.patching import wraps_attribute
from moeverify.outcome import Finding, Status
from moeverify.records.build import Build, Flag

_TWO_GIB = 1 << 31

_AMD_MATRIX = re.compile(r"^\s*(v_(?:mfma|smfmac|wmma|swmmac)_\w+)", re.MULTILINE)
_PTX_MATRIX = re.compile(r"(?<![\w.])((?:wgmma\.mma_async|mma|tcgen05\.mma)\.[\w.:]+)")
_SIMDS = 4
# Of a quarter of any SM: the registers of each lane, and in what steps a warp gets them.
_LANE_REGISTERS, _REGISTER_STEP = 512, 8


@dataclass
class Capture:
    """The launches of one call."""

    architecture: Architecture
    # By the address of their storage: the kernel's inputs, and those of them that hold routing.
    inputs: set[int] = field(default_factory=set)
    routing: set[int] = field(default_factory=set)
    over_2gib: bool = False
    on_progress: Callable[[], None] = lambda: None
    # By what tells their code apart.
    builds: dict[object, Build] = field(default_factory=dict)
    is_autotuning: bool = False
    # The launch behind each error that was raised, which the launcher may have caught.
    errors: dict[BaseException, Build] = field(default_factory=dict)


_active: list[Capture] = []


def install() -> None:
    wraps_attribute(JITFunction, "run")(_compile_launch)
    wraps_attribute(Autotuner, "run")(_compile_configs)
    Tensor.ptr_range = _pointer_range  # type: ignore[attr-defined]


@contextmanager
def capturing(capture: Capture) -> Iterator[None]:
    _active.append(capture)
    try:
        yield
    finally:
        _active.pop()


def _compile_launch(original: Any, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """It raises what a real launch would, so a launcher that falls back to a smaller tile does so here too."""
    capture = _active[-1]
    config = _config(function, args, kwargs)
    launch = Build(function.__name__, config, over_2gib=capture.over_2gib, is_autotuned=capture.is_autotuning)
    try:
        compiled = original(function, *args, grid=grid, warmup=True, **kwargs)
    except Exception as error:
        failed = replace(launch, lds_limit=capture.architecture.lds, flags=[Flag.FAILED.value], error=summary(error))
        capture.errors[error] = capture.builds.setdefault((launch.name, config), failed)
        raise
    if compiled.hash not in capture.builds:
        capture.builds[compiled.hash] = measured(launch, compiled, capture.architecture)
        capture.on_progress()
    build = capture.builds[compiled.hash]
    if Flag.OVER_LDS in build.flags and not warmup:
        refusal = OutOfResources(build.lds, build.lds_limit, "shared memory")
        capture.errors[refusal] = build
        raise refusal
    for tensor in _tensors((*args, *kwargs.values())):
        if tensor.untyped_storage().data_ptr() not in capture.inputs:
            forget_values(tensor)
    return compiled


def _compile_configs(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    capture, configs = _active[-1], tuner.configs
    if len(configs) < 2:
        return original(tuner, *args, **kwargs)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    usable, errors = [], []
    try:
        capture.is_autotuning = True
        for config in list(tuner.prune_configs(kwargs)):
            tuner.configs = [config]
            try:
                usable.append(original(tuner, *args, **kwargs))
            except UNUSABLE as error:
                errors.append(error)
    finally:
        tuner.configs, capture.is_autotuning = configs, False
    if not usable:
        raise errors[0]
    return usable[0]


def _pointer_range(tensor: Tensor) -> int:
    """AMD's backend asks this of each pointer, if it can, to choose between buffer and global instructions."""
    storage, capture = tensor.untyped_storage(), _active[-1]
    return _TWO_GIB if capture.over_2gib and storage.data_ptr() not in capture.routing else storage.nbytes()


def _config(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    given = {**dict(zip(function.arg_names, args, strict=False)), **kwargs}
    at_run_time = {parameter.name for parameter in function.params if not parameter.is_constexpr}
    return ", ".join(f"{name}={_text(value)}" for name, value in given.items() if name not in at_run_time)


def _text(value: Any) -> str:
    """Without addresses, which would differ from run to run."""
    return str(getattr(value, "__name__", type(value).__name__ if " at 0x" in str(value) else value))


def _tensors(values: tuple[Any, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(tuple(value))
        elif torch.is_tensor(
            tensor := getattr(value, "base", value)
        ):  # Descriptors and reinterpreted tensors have one.
            yield tensor


def measured(launch: Build, compiled: Any, architecture: Architecture) -> Build:
    read = _amd_figures if architecture.is_amd else _nvidia_figures
    instructions, registers, spills, scratch, waves = read(compiled)
    lds, limit = compiled.metadata.shared, architecture.lds
    # Gluon has no TTIR, and names its instructions itself.
    operations = set(re.findall(r"\btt\.dot\w*", compiled.asm.get("ttir", "")))
    is_scaled = any("scale" in name for name in instructions)
    flags = {
        Flag.OVER_LDS: limit is not None and lds > limit,
        Flag.SPILLS: spills or scratch,
        Flag.NO_MATRIX: operations and not instructions,
        Flag.UPCAST: "tt.dot_scaled" in operations and architecture.has_scaled_matrix and not is_scaled,
    }
    return replace(
        launch,
        matrix_instructions=dict(sorted(Counter(instructions).items())),
        registers=registers,
        spills=spills,
        scratch=scratch,
        lds=lds,
        lds_limit=limit,
        occupancy=occupancy(architecture, waves, compiled.metadata.num_warps, lds),
        flags=[flag.value for flag, is_raised in flags.items() if is_raised],
    )


def occupancy(architecture: Architecture, waves_by_registers: int, group_waves: int, lds: int) -> float | None:
    """Only whole workgroups are resident. AMD's compiler gives a figure that knows nothing of Triton's LDS."""
    if architecture.lds is None:
        return None
    groups = [_SIMDS * min(waves_by_registers, architecture.most_waves or waves_by_registers) // group_waves]
    if needed := lds + architecture.reserved_lds:
        groups.append((architecture.lds + architecture.reserved_lds) // needed)
    if architecture.most_workgroups:
        groups.append(architecture.most_workgroups)
    return min(groups) * group_waves / _SIMDS


def _amd_figures(compiled: Any) -> tuple[list[str], int, int, int, int]:
    code = compiled.asm["amdgcn"]
    names = (".vgpr_count", ".vgpr_spill_count", ".private_segment_fixed_size", "; Occupancy")
    registers, spills, scratch, waves = (_figure(name, code) for name in names)
    return _AMD_MATRIX.findall(code), registers, spills, scratch, waves


def _nvidia_figures(compiled: Any) -> tuple[list[str], int, int, int, int]:
    """The cubin does not tell spills from other local memory, so they are its words, as in Triton's `n_spills`."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True).stdout
    registers, scratch = _figure("REG", usage), _figure("STACK", usage) + _figure("LOCAL", usage)
    allotted = -(-max(1, registers) // _REGISTER_STEP) * _REGISTER_STEP
    return _PTX_MATRIX.findall(compiled.asm["ptx"]), registers, scratch // 4, scratch, _LANE_REGISTERS // allotted


def _figure(name: str, text: str) -> int:
    if not (found := re.findall(rf"{re.escape(name)}: *(\d+)", text)):
        raise Finding(Status.INVALID, f"this Triton's output does not give `{name}` where moeverify looks for it")
    return max(map(int, found))
