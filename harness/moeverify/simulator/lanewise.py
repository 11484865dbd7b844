"""Decoding the instructions that have a `Formula`, in each of their encodings.

An encoding says which bits of which lane a source is read from, and where the result goes: SDWA and `op_sel` pick parts
of a register, DPP reads a neighbour's, a packed instruction computes two halves, and dual issue joins two instructions.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from moeverify.simulator import floats, integers
from moeverify.simulator.assembly import EXEC, VCC, Instruction, Operand
from moeverify.simulator.chips import Chip
from moeverify.simulator.floats import fused, narrowed, packed
from moeverify.simulator.formulas import Formula
from moeverify.simulator.operands import (
    BYTES,
    HALVES,
    INLINE_INTEGERS,
    TYPES,
    WHOLE,
    Field,
    Read,
    Write,
    reader,
    refusal,
    registers,
    writer,
)
from moeverify.simulator.outcome import Unsupported
from moeverify.simulator.waves import VECTOR_REGISTERS, Array, Decoder, Step, Waves

FORMULAS = integers.FORMULAS | floats.FORMULAS

_SDWA_FIELDS = {"DWORD": WHOLE, "WORD_0": HALVES[0], "WORD_1": HALVES[1]} | {f"BYTE_{n}": BYTES[n] for n in range(4)}
_IMPLIED = {"exec": Operand("exec", "scalar", EXEC, 2), "exec_lo": Operand("exec_lo", "scalar", EXEC, 1)}
# It holds a DPP instruction's permuted source.
_SPARE = VECTOR_REGISTERS


def _decode(formula: Formula, instruction: Instruction) -> Step:
    if instruction.is_inline and instruction.opcode in floats.DIVISION_STEPS:
        raise Unsupported(f"{instruction.opcode} in inline assembly")
    if instruction.take("dpp"):
        return _with_neighbours_source(formula, instruction)
    written = instruction.expect(sum(map(_is_written, formula.results + formula.sources)))
    destination = written[0]
    source_fields, field, keeps_rest = _fields(formula, instruction)
    writes = [_result(kind, written, field, keeps_rest) for kind in formula.results]
    reads = [
        _source(kind, written, destination, part, instruction.chip)
        for kind, part in zip(formula.sources, source_fields, strict=True)
    ]
    compute = _computation(formula, instruction)
    if formula.results == ("f16",) and destination.kind == "vector":
        return lambda waves: writes[0](waves, _overflow_checked(waves, compute, [read(waves) for read in reads], "f16"))
    if len(writes) == 1:
        return lambda waves: writes[0](waves, compute(*[read(waves) for read in reads]))

    def step(waves: Waves) -> None:
        for write, values in zip(writes, compute(*[read(waves) for read in reads]), strict=True):
            write(waves, values)

    return step


def _is_written(kind: str) -> bool:
    return kind not in ("scc", "lane") and "@" not in kind


def _fields(formula: Formula, instruction: Instruction) -> tuple[list[Field], Field, bool]:
    """The bits that each source is read from, those that the result goes to, and whether the rest are kept."""
    count = len(formula.sources)
    if instruction.take("sdwa"):
        sources = [_SDWA_FIELDS[instruction.take(f"src{n}_sel", "DWORD")] for n in range(count)]
        unused = instruction.take("dst_unused", "UNUSED_PRESERVE")
        if unused == "UNUSED_SEXT":
            raise Unsupported(f"the modifier dst_unused:{unused} of {instruction.opcode}")
        return sources, _SDWA_FIELDS[instruction.take("dst_sel", "DWORD")], unused == "UNUSED_PRESERVE"
    is_half = ["16" in kind for kind in (*formula.sources, formula.results[0])]
    if not any(is_half) or instruction.opcode.startswith("s_"):
        return [WHOLE] * count, WHOLE, False
    selected = instruction.take("op_sel", [0] * (count + 1))
    # The last flag is the destination's, unless that is a comparison's mask.
    flagged = len(selected) - (not formula.results[0].startswith("mask"))
    sources = [HALVES[1] if is_half[n] and n < flagged and selected[n] else WHOLE for n in range(count)]
    if is_half[-1] and (formula.keeps_other_half or selected[-1] or not instruction.chip.is_gfx9):
        return sources, HALVES[selected[-1]], True
    return sources, WHOLE, False


def _result(kind: str, written: list[Operand], field: Field, keeps_rest: bool) -> Write:
    if kind == "scc":
        return _write_scc
    kind, _, implied = kind.partition("@")
    return writer(_IMPLIED[implied] if implied else written.pop(0), kind, field, keeps_rest)


def _write_scc(waves: Waves, flags: Array) -> None:
    waves.scc = waves.where_active(flags, waves.scc)


def _source(kind: str, written: list[Operand], destination: Operand, field: Field, chip: Chip) -> Read:
    if kind == "scc":
        return lambda waves: waves.scc
    if kind == "lane":
        return lambda waves: waves.lane
    kind, _, implied = kind.partition("@")
    operand = {**_IMPLIED, "old": destination}[implied] if implied else written.pop(0)
    if kind == "u64" and chip.is_gfx9 and 2**32 <= int(operand.value) % 2**64 < 2**64 + INLINE_INTEGERS.start:
        # The assembler takes a negative number for a literal of 32 bits, but the manual extends that with zeros.
        raise refusal(operand)
    return reader(operand, kind, field)


def _computation(formula: Formula, instruction: Instruction) -> Callable[..., Any]:
    compute, kind = formula.compute, formula.results[0]
    if formula.parameter:
        compute = partial(compute, instruction.take(formula.parameter, 0))
    if "f" in kind and instruction.take("clamp"):
        return lambda *sources: _within_unit(compute(*sources))
    if formula.can_saturate and instruction.take("clamp"):
        limits = np.iinfo(TYPES[kind])
        return lambda *sources: np.clip(compute(*(a.astype(np.int64) for a in sources)), limits.min, limits.max)
    return compute


def _within_unit(values: Array) -> Array:
    """A NaN becomes 0."""
    return np.where(values > 0, np.minimum(values, np.ones((), values.dtype)), np.zeros((), values.dtype))


def _overflow_checked(waves: Waves, compute: Callable[..., Array], sources: list[Array], kind: str) -> Array:
    """In the saturating mode, a 16-bit float that overflows is the largest finite value. A true Inf stays."""
    values = compute(*sources)
    values = narrowed(values, kind) if "f" in kind else values.astype(TYPES[kind])
    if not kind.endswith("f16") or not waves.saturates.any():
        return values
    overflowed = waves.saturates & np.isinf(values) & np.isfinite(compute(*(a.astype(np.float64) for a in sources)))
    return np.where(overflowed, np.copysign(ml_dtypes.finfo(values.dtype).max, values), values)


def _with_neighbours_source(formula: Formula, instruction: Instruction) -> Step:
    """DPP. A lane whose source lane is missing or off is left alone, or with `bound_ctrl` reads 0."""
    lane = np.arange(instruction.chip.lanes)
    origin = _dpp_origin(instruction, lane)
    rows, banks = instruction.take("row_mask", 15), instruction.take("bank_mask", 15)
    is_enabled = (rows >> (lane // 16)) & (banks >> (lane // 4 % 4)) & 1 == 1
    # gfx9's assembler sets the bit for `bound_ctrl:0` too.
    bound = instruction.take("bound_ctrl")
    reads_zero = bound is not None and (bound == 1 or instruction.chip.is_gfx9)
    position = sum(map(_is_written, formula.results))
    source = instruction.operands[position]
    if source.kind != "vector":
        raise refusal(source)
    instruction.operands[position] = replace(source, first=_SPARE)
    plain = _decode(formula, instruction)

    def step(waves: Waves) -> None:
        before = waves.live
        live = np.ones((1, len(lane)), np.bool_) if before is None else before
        has_source = (origin >= 0) & live[:, origin]
        for n in range(source.count):
            words = waves.widened(waves.vector[source.first + n])[:, origin]
            waves.vector[_SPARE + n] = np.where(has_source, words, np.uint32(0))
        waves.live = writing = live & is_enabled & (has_source | reads_zero)
        plain(waves)
        if waves.live is writing:  # Otherwise it has written EXEC.
            waves.live = before

    return step


def _dpp_origin(instruction: Instruction, lane: Array) -> Array:
    """The lane that each lane reads, or -1. A row is 16 lanes."""
    row, place = lane & ~15, lane & 15
    forms: dict[str, Callable[[Any], Array]] = {
        "quad_perm": lambda picks: (lane & ~3) + np.array(picks)[lane & 3],
        "row_shl": lambda n: np.where(place + n < 16, lane + n, -1),
        "row_shr": lambda n: np.where(place >= n, lane - n, -1),
        "row_ror": lambda n: row + (place - n) % 16,
        "row_mirror": lambda _: lane ^ 15,
        "row_half_mirror": lambda _: lane ^ 7,
        "row_bcast": lambda n: row - 1 if n == 15 else np.where(lane >= 32, 31, -1),
        "row_newbcast": lambda n: row + n,
        "row_share": lambda n: row + n,
        "row_xmask": lambda n: lane ^ n,
        "wave_shl": lambda _: np.where(lane + 1 < len(lane), lane + 1, -1),
        "wave_shr": lambda _: lane - 1,
        "wave_rol": lambda _: (lane + 1) % len(lane),
        "wave_ror": lambda _: (lane - 1) % len(lane),
    }
    for name, origin in forms.items():
        if name in instruction.modifiers:
            return origin(instruction.take(name))
    raise Unsupported(f"the DPP modifiers {', '.join(instruction.modifiers)} of {instruction.opcode}")


def _decode_packed(formula: Formula, instruction: Instruction) -> Step:
    """`op_sel` says which half of each source the low result reads, and `op_sel_hi` the high.

    In fp32 a half is a whole register.
    """
    kind, count = formula.results[0], len(formula.sources)
    destination, *sources = instruction.expect(1 + count)
    first = registers(destination).start
    reads = []
    for selector, default, negation in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        halves = instruction.take(selector, [default] * count)
        negations = instruction.take(negation, [0] * count) if "f" in kind else [0] * count
        described = zip(sources, formula.sources, halves, negations, strict=True)
        reads.append([_half_reader(instruction, replace(a, negated=bool(n)), t, half) for a, t, half, n in described])
    compute = _computation(formula, instruction)

    def step(waves: Waves) -> None:
        low, high = (_overflow_checked(waves, compute, [read(waves) for read in half], kind) for half in reads)
        if kind == "f32":
            waves.set_vector(first, low.view(np.uint32))
            waves.set_vector(first + 1, high.view(np.uint32))
        else:
            waves.set_vector(first, packed(low, high))

    return step


def _half_reader(instruction: Instruction, operand: Operand, kind: str, half: int) -> Read:
    if "16" in kind:
        return reader(operand, kind, HALVES[half])
    if operand.kind != "vector" and not instruction.chip.is_gfx9:
        half = 0  # gfx1250 copies one scalar word to both halves.
    if operand.kind != "constant":
        return reader(replace(operand, first=operand.first + half, count=1), kind)
    if half:
        is_extended = isinstance(operand.value, int) and operand.value < 0 and operand.value in INLINE_INTEGERS
        operand = replace(operand, value=-1 if is_extended else 0)
    return reader(operand, kind)


def _decode_packed_move(instruction: Instruction) -> Step:
    destination, *sources = instruction.expect(3)
    first, halves = registers(destination).start, instruction.take("op_sel", [0, 0])
    reads = [_half_reader(instruction, source, "u32", half) for source, half in zip(sources, halves, strict=True)]

    def step(waves: Waves) -> None:
        for n, words in enumerate([read(waves) for read in reads]):
            waves.set_vector(first + n, words)

    return step


def _decode_mixed(narrow: str, place: Field, instruction: Instruction) -> Step:
    """An fp32 multiply-add. `op_sel_hi` says which sources are of the narrow type, and `op_sel` in which half."""
    destination, *sources = instruction.expect(4)
    described = zip(sources, instruction.take("op_sel_hi", [0] * 3), instruction.take("op_sel", [0] * 3), strict=True)
    reads = [reader(a, narrow, HALVES[half]) if is_narrow else reader(a, "f32") for a, is_narrow, half in described]
    kind = "f32" if place == WHOLE else narrow
    write = writer(destination, kind, place, keeps_rest=True)
    compute = _computation(Formula((kind,), (), lambda *a: fused(*a).astype(np.float32)), instruction)
    return lambda waves: write(waves, _overflow_checked(waves, compute, [read(waves) for read in reads], kind))


def _decode_narrowing_pair(kind: str, instruction: Instruction) -> Step:
    destination, *sources = instruction.expect(3)
    reads, write = [reader(source, "f32") for source in sources], writer(destination, "u32")
    return lambda waves: write(
        waves, packed(*(_overflow_checked(waves, lambda a: a, [read(waves)], kind) for read in reads))
    )


def _decode_dual_half(opcode: str, instruction: Instruction) -> Step:
    if opcode == "v_bitop2_b32":
        instruction.operands.append(Operand("0", "constant"))
        opcode = "v_bitop3_b32"
    if opcode == "v_cndmask_b32" and len(instruction.operands) == 3:
        instruction.operands.append(Operand("vcc_lo", "scalar", VCC, 1))
    return _decode(FORMULAS[opcode], instruction)


def issued_together(first: Step, destination: Operand, second: Step) -> Step:
    """Both read before either writes."""
    written = registers(destination)

    def step(waves: Waves) -> None:
        before = waves.vector[written]
        first(waves)
        after, waves.vector[written] = waves.vector[written], before
        second(waves)
        waves.vector[written] = after

    return step


_PACKED = (
    "add_f32 mul_f32 fma_f32 add_f16 mul_f16 fma_f16 max_f16 min_f16 max_num_f16 min_num_f16 maximum_f16 minimum_f16 "
    "add_u16 add_i16 sub_u16 sub_i16 mul_lo_u16 mad_u16 mad_i16 max_u16 max_i16 min_u16 min_i16 "
    "lshlrev_b16 lshrrev_b16 ashrrev_i16"
)
_PACKED_BF16 = "add mul fma max_num min_num"
_DUAL = (
    "mov_b32 cndmask_b32 bitop2_b32 lshlrev_b32 lshrrev_b32 ashrrev_i32 add_nc_u32 sub_nc_u32 max_i32 min_i32 "
    "add_f32 sub_f32 subrev_f32 mul_f32 fma_f32 fmac_f32 fmaak_f32 fmamk_f32 max_num_f32 min_num_f32"
)


def _in_bf16(formula: Formula) -> Formula:
    return replace(formula, results=("bf16",), sources=("bf16",) * len(formula.sources))


DECODERS: dict[str, Decoder] = {
    **{opcode: partial(_decode, formula) for opcode, formula in FORMULAS.items()},
    **{f"v_dual_{name}": partial(_decode_dual_half, f"v_{name}") for name in _DUAL.split()},
    **{f"v_pk_{name}": partial(_decode_packed, FORMULAS[f"v_{name}"]) for name in _PACKED.split()},
    **{
        f"v_pk_{name}_bf16": partial(_decode_packed, _in_bf16(FORMULAS[f"v_{name}_f16"]))
        for name in _PACKED_BF16.split()
    },
    "v_pk_mov_b32": _decode_packed_move,
    "v_fma_mix_f32": partial(_decode_mixed, "f16", WHOLE),
    "v_fma_mix_f32_bf16": partial(_decode_mixed, "bf16", WHOLE),
    **{f"v_fma_mixlo_{kind}": partial(_decode_mixed, kind, HALVES[0]) for kind in ("f16", "bf16")},
    **{f"v_fma_mixhi_{kind}": partial(_decode_mixed, kind, HALVES[1]) for kind in ("f16", "bf16")},
    **{f"v_cvt_pk_{kind}_f32": partial(_decode_narrowing_pair, kind) for kind in ("f16", "bf16")},
}
