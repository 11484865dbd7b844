"""Launching a kernel: its arguments, the registers that each wave starts with, and the order of its workgroups."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from moeverify.simulator.assembly import TTMP, Program
from moeverify.simulator.blocks import Blocks
from moeverify.simulator.cells import POISON_BYTE
from moeverify.simulator.chips import CHIPS
from moeverify.simulator.global_memory import GlobalMemory, Region
from moeverify.simulator.lds import Lds
from moeverify.simulator.outcome import Outcome, Unsupported
from moeverify.simulator.scheduler import run_batch
from moeverify.simulator.waves import Array, Waves

# Enough that numpy's overhead for a call is small beside its work, and few enough for the CPU's caches.
_LANES_IN_A_BATCH = 8192
# As on a chip, only so many workgroups are resident. One that waits for a later one than those waits for ever.
_MOST_RESIDENT_BATCHES = 64
# The only settings of these directives that are modelled.
_MODES = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
    "ieee_mode": 1,
    "dx10_clamp": 1,
    "fp16_overflow": 0,
    "uses_dynamic_stack": 0,
    "user_sgpr_private_segment_buffer": 0,
}


class Kernel:
    """The assembly of one kernel, with what has been decoded of it."""

    def __init__(self, assembly: str, arch: str) -> None:
        if arch not in CHIPS:
            raise Unsupported(f"the architecture {arch}")
        self.program = Program(assembly, CHIPS[arch])
        self.blocks = Blocks(self.program)
        for name, modelled in {**_MODES, "wavefront_size32": int(CHIPS[arch].lanes == 32)}.items():
            if (value := self.program.directive(name, modelled)) != modelled:
                raise Unsupported(f"the directive .amdhsa_{name} {value}")


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    waves_per_group: int
    lds_bytes: int
    # The bytes of each of the kernel's own arguments, in order.
    arguments: Sequence[bytes]
    # All the memory that it may touch.
    regions: Sequence[Region]
    # Whether its author writes buffer instructions, and so may use their range check as a mask.
    masks_by_range: bool = True


@dataclass
class _Arguments:
    """The region that holds them."""

    name = "the kernel's arguments"
    is_operand = True
    start: int
    size: int
    unwritten: NDArray[np.uint8] | None = None

    def first_stray(self, offsets: NDArray[np.int64], width: int) -> str | None:
        return (
            "memory that is in none of its tensors" if offsets.min() < 0 or offsets.max() + width > self.size else None
        )


def run(kernel: Kernel, launch: Launch, outcome: Outcome) -> None:
    """Fills in `outcome` as it goes, so that the hazards are there even if it raises."""
    arguments = _argument_bytes(kernel.program, launch)
    regions = [*launch.regions, _Arguments(arguments.ctypes.data, len(arguments))]
    memory = GlobalMemory(regions, outcome, launch.masks_by_range, kernel.program.swaps_words)
    batches = (run_batch(kernel.blocks, waves) for waves in _batches(kernel.program, launch, memory, arguments))
    resident: deque[Iterator[None]] = deque()
    with np.errstate(all="ignore"):
        while True:
            if len(resident) < _MOST_RESIDENT_BATCHES and (batch := next(batches, None)):
                resident.append(batch)
            if not resident:
                return
            for _ in range(len(resident)):
                batch = resident.popleft()
                if next(batch, StopIteration) is not StopIteration:
                    resident.append(batch)


def _argument_bytes(program: Program, launch: Launch) -> Array:
    own = [argument for argument in program.arguments if not argument.kind.startswith("hidden_")]
    if [argument.size for argument in own] != [len(value) for value in launch.arguments]:
        raise Unsupported("arguments that differ from those that the assembly lists")
    hidden = {"hidden_dynamic_lds_size": launch.lds_bytes, "hidden_grid_dims": 3}
    for axis, groups, threads in zip(
        "xyz", launch.grid, (launch.waves_per_group * program.chip.lanes, 1, 1), strict=True
    ):
        hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
    # The others are remainders, offsets, and pointers to services of the runtime. All stay 0.
    known = [(a, hidden[a.kind].to_bytes(a.size, "little")) for a in program.arguments if a.kind in hidden]
    size = max((argument.offset + argument.size for argument in program.arguments), default=0)
    data = np.zeros(-(-size // 64) * 64 + 64, np.uint8)
    for argument, value in [*zip(own, launch.arguments, strict=True), *known]:
        data[argument.offset : argument.offset + argument.size] = list(value)
    return data


def _batches(program: Program, launch: Launch, memory: GlobalMemory, arguments: Array) -> Iterator[Waves]:
    chip, per_group, total = program.chip, launch.waves_per_group, prod(launch.grid)
    most = max(1, _LANES_IN_A_BATCH // (per_group * chip.lanes))
    for first in range(0, total, most):
        groups = min(most, total - first)
        lds = Lds(groups, per_group, launch.lds_bytes + program.directive("group_segment_fixed_size"))
        waves = Waves(chip, first, groups, per_group, memory, lds)
        scratch = program.directive("private_segment_fixed_size")
        waves.scratch = np.full((waves.total, chip.lanes, scratch), POISON_BYTE, np.uint8)
        _start(program, waves, launch.grid, arguments)
        yield waves


def _start(program: Program, waves: Waves, grid: tuple[int, int, int], arguments: Array) -> None:
    """The directives say which registers are filled in, in a fixed order. Those that are not modelled stay poison."""
    has = program.directive
    group, wave = np.divmod(waves.ids[:, None], waves.per_group)
    x, y, z = (index.astype(np.uint32) for index in np.unravel_index(waves.first_group + group, grid, order="F"))
    x, y, z = (index[:1] if size == 1 else index for index, size in zip((x, y, z), grid, strict=True))
    waves.vector[0] = wave.astype(np.uint32) * waves.chip.lanes + waves.lane
    first = 2 * has("user_sgpr_dispatch_ptr") + 2 * has("user_sgpr_queue_ptr")
    if has("user_sgpr_kernarg_segment_ptr"):
        waves.scalar[first : first + 2] = np.array([arguments.ctypes.data], np.uint64).view(np.uint32)[:, None, None]
        first += 2
    first += 2 * has("user_sgpr_dispatch_id")
    preloaded = arguments.view(np.uint32)[has("user_sgpr_kernarg_preload_offset") :]
    preloaded = preloaded[: has("user_sgpr_kernarg_preload_length")]
    waves.scalar[first : first + len(preloaded)] = preloaded[:, None, None]
    if waves.chip.is_gfx9:
        ids = [index for axis, index in zip("xyz", (x, y, z), strict=True) if has(f"system_sgpr_workgroup_id_{axis}")]
        waves.scalar[has("user_sgpr_count") : has("user_sgpr_count") + len(ids)] = ids
    else:
        waves.scalar[TTMP + 7 : TTMP + 10] = y | (z << 16), wave.astype(np.uint32) << 25, x
