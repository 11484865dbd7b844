"""Decoding waits, changes of mode, and the instructions that change nothing that is modelled."""

from functools import partial

import numpy as np

from moeverify.simulator.assembly import Instruction
from moeverify.simulator.memory_instructions import CACHE_HINTS, counter_of
from moeverify.simulator.operands import refusal, writer
from moeverify.simulator.outcome import Trap, Unsupported
from moeverify.simulator.waves import ZERO, Decoder, Step, Waves

# These concern time alone: scheduling, stalls between dependent instructions, and prefetching.
_TIMING = (
    "s_nop v_nop s_sleep s_setprio s_setprio_inc_wg s_clause s_delay_alu s_wait_alu s_wait_xcnt global_prefetch_b8"
)
_SATURATION = ("HW_REG_MODE, 23, 1", "HW_REG_WAVE_MODE, 23, 1")
# How instructions are scheduled, and how they are replayed after a page fault.
_TIMING_MODES = ("HW_REG_WAVE_SCHED_MODE, 0, 2", "HW_REG_WAVE_MODE, 25, 1")
# Of fp32, and of the other floats. 0 is to nearest even, which alone is modelled.
_ROUNDING_MODES = tuple(f"{register}, {bit}, 2" for register in ("HW_REG_MODE", "HW_REG_WAVE_MODE") for bit in (0, 2))
# They tell which cluster a workgroup is in, and are 0 without clusters.
_CLUSTER_FIELDS = ("HW_REG_IB_STS2, 6, 4", "HW_REG_IB_STS2, 21, 4")


def _nothing(waves: Waves) -> None:
    pass


def _decode_timing(instruction: Instruction) -> Step:
    instruction.modifiers.clear()
    instruction.needs = 0
    return _nothing


def _number(instruction: Instruction) -> int:
    (operand,) = instruction.expect(1)
    if operand.kind != "constant" or not isinstance(operand.value, int):
        raise refusal(operand)
    return operand.value


def _waiting(counts: dict[str, int | None]) -> Step:
    # Scalar loads return in any order, so only a wait for all of them tells that one has.
    waits = [(name, left) for name, left in counts.items() if left is not None and (name != "scalar" or left == 0)]

    def step(waves: Waves) -> None:
        for counter, left in waits:
            waves.scoreboard.wait(counter, waves.running, left)

    return step


def _decode_gfx9_wait(instruction: Instruction) -> Step:
    """One counter is for vector memory, and one for LDS and scalar loads together."""
    if instruction.operands:
        bits = _number(instruction)
        memory, local = (bits & 15) | (bits >> 14 & 3) << 4, bits >> 8 & 15
        # A field with every bit set means no wait.
        counts = {"vmcnt": None if memory == 63 else memory, "lgkmcnt": None if local == 15 else local}
    else:
        counts = {name: instruction.take(name) for name in ("vmcnt", "lgkmcnt", "expcnt")}
    return _waiting({"vm": counts["vmcnt"], "lds": counts["lgkmcnt"], "scalar": counts["lgkmcnt"]})


def _decode_wait(counter: str, instruction: Instruction) -> Step:
    return _waiting({counter: _number(instruction)})


def _decode_wait_with_lds(counter: str, instruction: Instruction) -> Step:
    return _waiting({counter: _number(instruction) >> 8, "lds": _number(instruction) & 255})


def _decode_cache_operation(returns: bool, instruction: Instruction) -> Step:
    """It does nothing here, but takes a place in a counter's queue."""
    instruction.expect(0)
    instruction.ignore(*CACHE_HINTS)
    counter = counter_of(instruction, returns)
    return lambda waves: waves.scoreboard.issue(counter, waves.running)


def _decode_set_mode(instruction: Instruction) -> Step:
    field, flag = instruction.take("hwreg"), np.full((1, 1), _number(instruction) & 1 == 1)
    if field in _TIMING_MODES or (field in _ROUNDING_MODES and _number(instruction) == 0):
        return _nothing
    if field not in _SATURATION:
        raise Unsupported(f"setting hwreg({field})")

    def step(waves: Waves) -> None:
        waves.saturates = waves.where_active(flag, waves.saturates)

    return step


def _decode_get_register(instruction: Instruction) -> Step:
    if (field := instruction.take("hwreg")) not in _CLUSTER_FIELDS:
        raise Unsupported(f"reading hwreg({field})")
    write = writer(instruction.expect(1)[0], "u32")
    return lambda waves: write(waves, ZERO)


def _decode_message(instruction: Instruction) -> Step:
    if (message := instruction.take("sendmsg")) != "MSG_DEALLOC_VGPRS":
        raise Unsupported(f"the message {message}")
    return _nothing


def _decode_register_bank(instruction: Instruction) -> Step:
    """The parser follows the compiler's comments instead, which inline assembly does not have."""
    if instruction.is_inline:
        raise Unsupported(f"{instruction.opcode} in inline assembly")
    return _nothing


def check_workgroup_barrier(instruction: Instruction) -> Step:
    """gfx1250 signals a barrier and then waits at it. Here the wait does both."""
    if instruction.operands and _number(instruction) != -1:
        raise Unsupported("a named barrier, or a cluster's")
    return _nothing


def _decode_trap(instruction: Instruction) -> Step:
    def step(waves: Waves) -> None:
        raise Trap(f"{waves.source}: the kernel traps")

    return step


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(_TIMING.split(), _decode_timing),
    "s_waitcnt": _decode_gfx9_wait,
    **{f"s_wait_{name}cnt": partial(_decode_wait, name) for name in ("load", "store", "async", "tensor")},
    "s_wait_dscnt": partial(_decode_wait, "lds"),
    "s_wait_kmcnt": partial(_decode_wait, "scalar"),
    **{f"s_wait_{name}cnt_dscnt": partial(_decode_wait_with_lds, name) for name in ("load", "store")},
    **dict.fromkeys(("buffer_inv", "global_inv"), partial(_decode_cache_operation, True)),
    **dict.fromkeys(("buffer_wbl2", "global_wb"), partial(_decode_cache_operation, False)),
    "s_setreg_imm32_b32": _decode_set_mode,
    "s_getreg_b32": _decode_get_register,
    "s_sendmsg": _decode_message,
    "s_set_vgpr_msb": _decode_register_bank,
    "s_barrier_signal": check_workgroup_barrier,
    "s_trap": _decode_trap,
}
