"""Reading from a compiled launch what it uses."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from typing import Any

import triton

from moeverify.architectures import Architecture
from moeverify.outcome import Finding, Status
from moeverify.results.build import Build, Flag

_AMD_MATRIX = re.compile(r"^\s*(v_(?:mfma|smfmac|wmma|swmmac)_\w+)", re.MULTILINE)
_PTX_MATRIX = re.compile(r"(?<![\w.])((?:wgmma\.mma_async|mma|tcgen05\.mma)\.[\w.:]+)")
_SIMDS = 4
# Of a quarter of any SM: the registers of each lane, and in what steps a warp gets them.
_LANE_REGISTERS, _REGISTER_STEP = 512, 8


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
