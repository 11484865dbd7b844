"""What the tests of the simulator's opcodes share: number formats, registers as integers, and probes of the counters.

The models come from AMD's ISA manuals, and use none of the simulator's arithmetic.
"""

import math
import re
import struct
from typing import NamedTuple

import pytest
import torch
from snippets import execute

from moeverify.simulator.blocks import decoded
from moeverify.simulator.outcome import Unsupported

GFX9, GFX950, GFX1250 = ("gfx942", "gfx950"), ("gfx950",), ("gfx1250",)
ALL = GFX9 + GFX1250
LANES = {"gfx942": 64, "gfx950": 64, "gfx1250": 32}
VCC, M0, EXEC = 106, 124, 126
EVERY_LANE, SOME_LANES = 2**64 - 1, 0x7DFE_B7DD_EF7B_DBF5


def check_by_table(table, opcode):
    """Each row is a pattern, its architectures, and a check that takes an architecture, the opcode and the groups."""
    for pattern, archs, check in table:
        if match := re.fullmatch(pattern, opcode):
            for arch in archs:
                check(arch, opcode, *match.groups())
            return
    pytest.fail(f"{opcode} has no model")


def run(arch, line, **state):
    """Execute it and wait for everything."""
    ended = execute(arch, "\n".join([line, *(wait(arch, counter) for counter in counters(arch))]), **state)
    assert not ended.hazards, line
    return ended


def assert_refuses_unknown_modifier(arch, line, **state):
    with pytest.raises(Unsupported, match="unheard_of"):
        execute(arch, f"{line} unheard_of:1", **state)


def live_lanes(arch, mask):
    return [lane for lane in range(LANES[arch]) if mask >> lane & 1]


def span(first, count, bank="v"):
    return f"{bank}{first}" if count == 1 else f"{bank}[{first}:{first + count - 1}]"


def scalars(first, count, value):
    return {first + n: value >> 32 * n & 0xFFFFFFFF for n in range(count)}


def vectors(first, count, values):
    """Consecutive registers that hold one wide integer in each lane."""
    return {first + n: [value >> 32 * n & 0xFFFFFFFF for value in values] for n in range(count)}


def lanes_of(ended, first, count=1, wave=0):
    columns = zip(*(ended.v(first + n)[wave].tolist() for n in range(count)), strict=True)
    return [join(words, 32) for words in columns]


def join(items, bits):
    return sum(item << bits * n for n, item in enumerate(items))


def field(value, bits, number):
    return value >> bits * number & (1 << bits) - 1


def signed(value, bits):
    return value - (value >> bits - 1 << bits)


def peek(data, at, size):
    return int.from_bytes(data[at : at + size], "little")


def poke(data, at, size, value):
    data[at : at + size] = (value % 256**size).to_bytes(size, "little")


def tensor_of(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def counters(arch):
    return ("vm", "lgkm") if arch in GFX9 else ("load", "store", "ds", "km", "async", "tensor")


def counter_for(arch, kind):
    """`kind` is one of gfx1250's counters."""
    return kind if arch not in GFX9 else "lgkm" if kind in ("ds", "km") else "vm"


def wait(arch, counter, left=0):
    return f"s_waitcnt {counter}cnt({left})" if arch in GFX9 else f"s_wait_{counter}cnt {left:#x}"


def assert_needs_wait(arch, line, kind, use, **state):
    """`use` touches the result. Only the wait on one counter makes that safe."""
    own = counter_for(arch, kind)
    others = [wait(arch, counter) for counter in counters(arch) if counter != own]
    assert "missing wait" in "".join(execute(arch, "\n".join([line, *others, use]), **state).hazards), line
    assert not execute(arch, "\n".join([line, wait(arch, own), use]), **state).hazards, line


def assert_counted(arch, line, kind, **state):
    """A wait that leaves one in flight settles an earlier load only if this line went into the same queue after it."""
    load, ds = counter_for(arch, "load"), counter_for(arch, "ds")
    code = f"""
        scratch_load_{"dword" if arch in GFX9 else "b32"} v200, off, off
        ds_bpermute_b32 v201, v202, v202
        {line}
        {wait(arch, load, 1)}
        {wait(arch, ds, 1)}
        v_mov_b32 v200, v200
        v_mov_b32 v201, v201
    """
    ended = execute(arch, code, **{"scratch": 4, **state, "v": {**state.get("v", {}), 202: 0}})
    settled = {counter for counter, register in ((load, 200), (ds, 201)) if ended.v(register)[0, 0] != 0x7FFF7FFF}
    assert settled == {kind and counter_for(arch, kind)} & {load, ds}, line
    if arch in GFX1250:
        assert (stores_in_flight_after([line, "s_wait_storecnt 3"], **state) == 2) == (kind == "store"), line


def stores_in_flight_after(lines, **state):
    """Of three earlier ones on gfx1250. Nothing in a wave shows that a store has finished, so ask the scoreboard."""
    waves, finished = execute("gfx1250", "s_mov_b32 s0, s0", **state).waves, []
    for _ in range(3):
        waves.scoreboard.issue("store", waves.running, on_finish=finished.append)
    for line in lines:
        decoded(line, waves.chip).step(waves)
    return 3 - len(finished)


class Format(NamedTuple):
    exponent: int
    mantissa: int
    bias: int
    # Which codes are not numbers: "ieee", "all ones", "minus zero" or "none".
    specials: str

    @property
    def bits(self):
        return 1 + self.exponent + self.mantissa

    @property
    def largest_code(self):
        return 2 ** (self.bits - 1) - 1 - {"ieee": 2**self.mantissa, "all ones": 1}.get(self.specials, 0)

    def decode(self, code):
        sign, magnitude = divmod(code, 2 ** (self.bits - 1))
        exponent, fraction = divmod(magnitude, 2**self.mantissa)
        if self.specials == "minus zero" and sign and not magnitude:
            return math.nan
        if magnitude > self.largest_code:
            return math.nan if fraction else (-1) ** sign * math.inf
        whole = fraction + (2**self.mantissa if exponent else 0)
        return (-1) ** sign * math.ldexp(whole, max(exponent, 1) - self.bias - self.mantissa)

    def encode(self, value, saturates=False):
        """To nearest, with ties to even."""
        nan = 2 ** (self.bits - 1) - (self.specials != "minus zero")
        if math.isnan(value):
            return nan
        size = min(abs(value), 2.0**300)
        exponent = max(math.frexp(size)[1] - 1 + self.bias, 1) if size else 1
        code = (exponent - 1 << self.mantissa) + round(math.ldexp(size, self.bias + self.mantissa - exponent))
        if code > self.largest_code:
            if saturates or self.specials == "none":
                code = self.largest_code
            elif self.specials == "ieee":
                code = self.largest_code + 1
            else:
                return nan
        is_negative = math.copysign(1, value) < 0 and (code or self.specials != "minus zero")
        return code + (2 ** (self.bits - 1) if is_negative else 0)


_FORMATS = {
    "f32": Format(8, 23, 127, "ieee"),
    "xf32": Format(8, 23, 127, "ieee"),
    "f16": Format(5, 10, 15, "ieee"),
    "bf16": Format(8, 7, 127, "ieee"),
    "fp8": Format(4, 3, 7, "all ones"),
    "bf8": Format(5, 2, 15, "ieee"),
    "fp6": Format(2, 3, 1, "none"),
    "bf6": Format(3, 2, 3, "none"),
    "fp4": Format(2, 1, 1, "none"),
}
_GFX942_FORMATS = {**_FORMATS, "fp8": Format(4, 3, 8, "minus zero"), "bf8": Format(5, 2, 16, "minus zero")}


def format_of(name, arch=None):
    return (_GFX942_FORMATS if arch == "gfx942" else _FORMATS)[name]


def atomic_result(operation, kind, old, data):
    """`kind` is a type such as u32 or bf16. For a compare-and-swap, the high half of `data` is what to compare with."""
    if kind == "f64":
        return peek(struct.pack("d", sum(struct.unpack("2d", struct.pack("2Q", old, data)))), 0, 8)
    if "f" in kind:
        form = format_of(kind)
        pairs = [(field(old, form.bits, n), field(data, form.bits, n)) for n in range(32 // form.bits)]
        return join([form.encode(form.decode(a) + form.decode(b)) for a, b in pairs], form.bits)
    bits = int(kind[1:])
    a, b = (signed(old, bits), signed(data, bits)) if kind[0] == "i" else (old, data)
    results = {"add": a + b, "sub": a - b, "min": min(a, b), "max": max(a, b), "and": a & b, "or": a | b, "xor": a ^ b}
    return (results | {"swap": b, "cmpswap": b if a == b >> bits else a})[operation] % 2**bits


def atomic_operand(rng, kind):
    if kind == "f64":
        return peek(struct.pack("d", rng.gauss(0, 9)), 0, 8)
    if "f" in kind:
        form = format_of(kind)
        return join([form.encode(rng.gauss(0, 9)) for _ in range(32 // form.bits)], form.bits)
    return rng.getrandbits(int(kind[1:]))


def input_place(arch, size, depth, bits, is_mixed, row, k):
    """The lane that holds an element of A or B, and its item there. Sets of lanes take turns along K, in runs."""
    sets = LANES[arch] // size
    if arch in GFX9:
        run = 16 if is_mixed and bits == 8 else depth // sets
    else:
        run = {32: 2, 16: 8, 8: 16 if is_mixed else 8, 4: 32}[bits]
    return row + size * (k // run % sets), k // (run * sets) * run + k % run


def output_place(arch, size, row, column):
    sets, run = LANES[arch] // size, 4 if arch in GFX9 else 8
    return column + size * (row // run % sets), row // (run * sets) * run + row % run
