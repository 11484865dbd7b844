"""Decoding loads, stores and atomics on global memory and scratch: scalar, `global_*`, `buffer_*` and `scratch_*`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moeverify.simulator.assembly import M0, Instruction, Operand
from moeverify.simulator.cells import ATOMICS, Atomic, Width, gather, scatter
from moeverify.simulator.lds import MASKED
from moeverify.simulator.operands import Read, reader, registers
from moeverify.simulator.outcome import Fault, Unsupported
from moeverify.simulator.waves import ZERO, Array, Decoder, Mask, Step, Waves

# Caches are not modelled, so these mean nothing.
CACHE_HINTS = ("sc0", "sc1", "nt", "glc", "th", "scope", "nv")
# Triton masks a lane of a buffer instruction by giving it one of these offsets, which are out of range.
_MASKING_OFFSETS = (0x80000000, 0xFFFFFFFF)
# The size that Triton gives every buffer. A smaller one is a bound that the code means to rely on.
_NO_BOUND = 0x7FFFFFFE


@dataclass(frozen=True)
class _Located:
    """The accesses that an instruction makes, in the order of the lanes that execute."""

    address: Array
    who: Array
    # Which of those lanes pass a buffer's range check, and so have an access. None means all.
    kept: Mask | None = None

    def only(self, lanes: Mask) -> "_Located":
        among_kept = lanes if self.kept is None else lanes[self.kept]
        return _Located(
            self.address[among_kept], self.who[among_kept], lanes if self.kept is None else lanes & self.kept
        )

    def of_kept(self, data: Array) -> Array:
        return data if self.kept is None else data[self.kept]

    def with_zeros(self, data: Array) -> Array:
        if self.kept is None:
            return data
        whole = np.zeros((len(self.kept), data.shape[1]), np.uint8)
        whole[self.kept] = data
        return whole


_Locate = Callable[[Waves], _Located]
# Takes the instruction, the operands that give its address, and the size of an access.
_Addressing = Callable[[Instruction, list[Operand], int], _Locate]


def _optional(operand: Operand, kind: str) -> Read:
    read = (lambda _: ZERO) if operand.kind == "off" else reader(operand, kind)
    return lambda waves: read(waves).astype(np.int64, copy=False)


def _global_addressing(instruction: Instruction, operands: list[Operand], size: int) -> _Locate:
    """A pair of vector registers, or a scalar base and a vector offset."""
    vector, scalar = operands
    narrow = "u32" if instruction.chip.is_gfx9 else "i32"
    read_vector, read_base = _optional(vector, "i64" if scalar.kind == "off" else narrow), _optional(scalar, "i64")
    scale, offset = size if instruction.take("scale_offset") else 1, instruction.take("offset", 0)
    return lambda waves: _Located(
        waves.of_live(read_vector(waves) * scale + (read_base(waves) + offset)), waves.waves_of_live()
    )


def _buffer_addressing(instruction: Instruction, operands: list[Operand], size: int) -> _Locate:
    """A descriptor's base and size, a vector offset and a scalar one. The chip drops what is out of range."""
    vector, descriptor, scalar = operands
    instruction.ignore("offen")  # Without it the vector operand is `off`.
    read_vector, read_scalar = _optional(vector, "u32"), _optional(scalar, "u32")
    words, immediate, is_gfx9 = (
        registers(descriptor, "scalar", 4),
        instruction.take("offset", 0),
        instruction.chip.is_gfx9,
    )

    def locate(waves: Waves) -> _Located:
        base, limit = waves.derived(("descriptor", words.start), waves.scalar[words], partial(_described, waves))
        own, shared = read_vector(waves), read_scalar(waves)
        offset = (own + immediate) & 0xFFFFFFFF if is_gfx9 else own + immediate
        room = waves.of_live(limit - shared - offset)
        located = _Located(waves.of_live(base + shared + offset), waves.waves_of_live())
        if room.min(initial=size) >= size:
            return located
        dropped = room < size
        if (room[dropped] >= 4).any() or (is_gfx9 and (waves.of_live(limit - offset)[dropped] >= size).any()):
            # The first is cut word by word. On the second, AMD's manual and its emulator disagree.
            raise Unsupported("a buffer access that is out of range only in part, or only by its scalar offset")
        offsets = waves.of_live(own)[dropped]
        is_unbounded = waves.of_live(limit)[dropped] >= _NO_BOUND
        if (unmasked := is_unbounded & (offsets != _MASKING_OFFSETS[0]) & (offsets != _MASKING_OFFSETS[1])).any():
            waves.memory.dropped(waves, int(offsets[unmasked][0]))
        return located.only(~dropped)

    return locate


def _described(waves: Waves, words: list[Array]) -> tuple[Array, Array]:
    """A buffer's base and size."""
    low, high, size, flags = (word.astype(np.int64) for word in words)
    if not waves.chip.is_gfx9:
        if waves.where_active(flags >> 28, ZERO).any():
            raise Unsupported("a buffer descriptor that swizzles, checks its stride, or is of another type")
        return low | (high & 0x1FFFFFF) << 32, high >> 25 | size << 7 | (flags & 0x3F) << 39
    if waves.where_active(high >> 31 | flags >> 23 & 1, ZERO).any():
        raise Unsupported("a buffer descriptor that swizzles, or adds the lane's number")
    return low | (high & 0xFFFF) << 32, size


@dataclass(frozen=True)
class _Space:
    addressing: _Addressing
    # How many operands give the address, and which operand a store's data is.
    address_operands: int
    data_position: int


_GLOBAL, _BUFFER = _Space(_global_addressing, 2, 1), _Space(_buffer_addressing, 3, 0)


def _is_coherent(instruction: Instruction) -> bool:
    """Whether a load sees what other workgroups write, as a volatile or atomic one must."""
    return "sc1" in instruction.modifiers or instruction.modifiers.get("scope") in ("SCOPE_DEV", "SCOPE_SYS")


def counter_of(instruction: Instruction, returns: bool) -> str:
    if instruction.chip.is_gfx9:
        return "vm"
    return "load" if returns else "store"


def _loaded(waves: Waves, located: _Located, size: int) -> Array:
    waves.outcome.counters.bytes_read += size * len(located.address)
    return located.with_zeros(waves.memory.load(waves, located.address, located.who, size))


def _decode_load(space: _Space, width: Width, instruction: Instruction) -> Step:
    if instruction.take("lds"):
        return _decode_load_to_lds(space, width, instruction)
    destination, *address = instruction.expect(1 + space.address_operands)
    first, locate = width.destination(destination), space.addressing(instruction, address, width.size)
    is_coherent, counter, filled = (
        _is_coherent(instruction),
        counter_of(instruction, True),
        instruction.loads_first_operand(),
    )
    instruction.ignore(*CACHE_HINTS)

    def step(waves: Waves) -> None:
        located = locate(waves)
        if is_coherent:
            waves.synchronised[located.who // waves.per_group] = True
        waves.set_live(first, width.words(_loaded(waves, located, width.size)))
        waves.scoreboard.issue(counter, waves.running, filled)

    return step


def _decode_load_to_lds(space: _Space, width: Width, instruction: Instruction) -> Step:
    """gfx9's lanes write one after the other from M0. One that fails the range check writes zeros."""
    offset = np.uint32(instruction.modifiers.get("offset", 0) % 2**32)
    locate = space.addressing(instruction, instruction.expect(space.address_operands), width.size)
    instruction.ignore(*CACHE_HINTS)
    stride = 16 if width.size > 4 else 4

    def step(waves: Waves) -> None:
        data = width.words(_loaded(waves, locate(waves), width.size)).view(np.uint8)
        address = waves.of_live((waves.scalar[M0] & 0x3FFFF) + offset + stride * waves.lane)
        finish = waves.lds.start_copy(waves, address, waves.waves_of_live(), data)
        waves.scoreboard.issue("vm", waves.running, on_finish=finish)

    return step


def _decode_async_load(width: Width, instruction: Instruction) -> Step:
    """gfx1250's lanes each have an address in LDS. The offset is added to both addresses."""
    in_lds, *address = instruction.expect(3)
    read, offset = reader(in_lds, "u32"), instruction.modifiers.get("offset", 0) % 2**32
    locate = _global_addressing(instruction, address, width.size)
    instruction.ignore(*CACHE_HINTS)

    def step(waves: Waves) -> None:
        to = waves.of_live(read(waves) + np.uint32(offset))
        data = _loaded(waves, locate(waves).only(to < MASKED), width.size)
        finish = waves.lds.start_copy(waves, to, waves.waves_of_live(), data)
        waves.scoreboard.issue("async", waves.running, on_finish=finish)

    return step


def _decode_async_store(width: Width, instruction: Instruction) -> Step:
    """It shares the loads' counter but may finish before earlier ones, so it takes no place in their queue."""
    vector, in_lds, scalar = instruction.expect(3)
    read, offset = reader(in_lds, "u32"), instruction.modifiers.get("offset", 0) % 2**32
    locate = _global_addressing(instruction, [vector, scalar], width.size)
    instruction.ignore(*CACHE_HINTS)

    def step(waves: Waves) -> None:
        address = waves.of_live(read(waves) + np.uint32(offset))
        _store(waves, locate(waves), waves.lds.read(waves, address, waves.waves_of_live(), width.size))

    return step


def _store(waves: Waves, located: _Located, data: Array) -> None:
    waves.outcome.counters.bytes_written += data.shape[1] * len(located.address)
    waves.memory.store(waves, located.address, located.who, located.of_kept(data))


def _decode_store(space: _Space, width: Width, instruction: Instruction) -> Step:
    operands = instruction.expect(1 + space.address_operands)
    data = width.data_in(operands.pop(space.data_position))
    locate, counter = space.addressing(instruction, operands, width.size), counter_of(instruction, False)
    instruction.ignore(*CACHE_HINTS)

    def step(waves: Waves) -> None:
        _store(waves, locate(waves), data(waves))
        waves.scoreboard.issue(counter, waves.running)

    return step


def _add_without_denormals(*terms: Array) -> Array:
    """By gfx9's manuals, the fp32 adder in its L2 cache flushes its inputs whatever the mode."""
    old, added = (term * (np.abs(term) >= np.finfo(np.float32).tiny) for term in terms)
    total: Array = old + added
    return total


def _decode_atomic(space: _Space, atomic: Atomic, instruction: Instruction) -> Step:
    if instruction.chip.is_gfx9 and atomic is ATOMICS["add_f32"]:
        atomic = replace(atomic, update=_add_without_denormals)
    returns = "sc0" in instruction.modifiers or "RETURN" in instruction.modifiers.get("th", "")
    has_own_destination = returns and space is _GLOBAL
    operands = instruction.expect(has_own_destination + 1 + space.address_operands)
    # A buffer atomic returns into the first of its data's registers.
    destination = replace(operands.pop(0) if has_own_destination else operands[0], count=atomic.size // 4)
    data = Width(atomic.size * atomic.operands).data_in(operands.pop(space.data_position))
    locate, counter = space.addressing(instruction, operands, atomic.size), counter_of(instruction, returns)
    instruction.ignore(*CACHE_HINTS)

    def step(waves: Waves) -> None:
        located = locate(waves)
        if atomic.synchronises:
            waves.synchronised[located.who // waves.per_group] = True
        found = waves.memory.update(waves, located.address, located.who, located.of_kept(data(waves)), atomic)
        waves.outcome.counters.bytes_read += found.size
        waves.outcome.counters.bytes_written += found.size
        if returns:
            waves.set_live(destination.first, located.with_zeros(found).view(np.uint32))
        waves.scoreboard.issue(counter, waves.running, destination.bits if returns else 0)

    return step


def _decode_scalar_load(width: Width, instruction: Instruction) -> Step:
    destination, base, offset = instruction.expect(3)
    first = registers(destination, "scalar", width.registers).start
    read_base, read_offset = reader(base, "i64"), _optional(offset, "i32" if offset.kind == "constant" else "u32")
    scale, immediate = width.size if instruction.take("scale_offset") else 1, instruction.take("offset", 0)
    filled, aligned = instruction.loads_first_operand(), -min(width.size, 4)
    instruction.ignore(*CACHE_HINTS)

    def step(waves: Waves) -> None:
        # Each part is aligned by itself, so low bits never carry.
        address = ((read_base(waves) & aligned) + (read_offset(waves) * scale & aligned) + (immediate & aligned))[:, 0]
        rows = np.arange(len(waves.ids)) if waves.active is None else np.flatnonzero(waves.active)
        is_uniform = len(address) == 1  # As for the kernel's arguments, which then stay uniform too.
        rows = rows[:1] if is_uniform else rows
        data = waves.memory.load_scalar(waves, address if is_uniform else address[rows], waves.ids[rows], width.size)
        words = np.zeros((len(address), width.registers), np.uint32)
        words[slice(None) if is_uniform else rows] = width.words(data)
        for n in range(width.registers):
            waves.set_scalar(first + n, words[:, n : n + 1].copy())
        waves.scoreboard.issue("scalar", waves.running, filled)

    return step


def _scratch_addressing(instruction: Instruction, vector: Operand, scalar: Operand, size: int) -> Read:
    """As offsets into `Waves.scratch`."""
    read_vector, read_scalar = _optional(vector, "i32"), _optional(scalar, "i32")
    scale, immediate = size if instruction.take("scale_offset") else 1, instruction.take("offset", 0)
    instruction.ignore(*CACHE_HINTS)

    def locate(waves: Waves) -> Array:
        _, lanes, room = waves.scratch.shape
        offset = waves.of_live(read_vector(waves) * scale + read_scalar(waves) + immediate)
        if offset.min(initial=0) < 0 or offset.max(initial=0) + size > room:
            raise Fault(f"{waves.source}: reaches outside its {room} bytes of scratch")
        waves.outcome.counters.scratch_bytes += size * len(offset)
        at: Array = waves.of_live(waves.ids[:, None] * lanes + waves.lane) * room + offset
        return at

    return locate


def _decode_scratch_load(width: Width, instruction: Instruction) -> Step:
    destination, vector, scalar = instruction.expect(3)
    first, locate = width.destination(destination), _scratch_addressing(instruction, vector, scalar, width.size)
    counter, filled = counter_of(instruction, True), instruction.loads_first_operand()

    def step(waves: Waves) -> None:
        waves.set_live(first, width.words(gather(waves.scratch.reshape(-1), locate(waves), width.size)))
        waves.scoreboard.issue(counter, waves.running, filled)

    return step


def _decode_scratch_store(width: Width, instruction: Instruction) -> Step:
    vector, source, scalar = instruction.expect(3)
    data, locate = width.data_in(source), _scratch_addressing(instruction, vector, scalar, width.size)
    counter = counter_of(instruction, False)

    def step(waves: Waves) -> None:
        scatter(waves.scratch.reshape(-1), locate(waves), data(waves))
        waves.scoreboard.issue(counter, waves.running)

    return step


def _spelt(table: dict[str, Width]) -> dict[str, Width]:
    """Each key holds gfx9's spelling and gfx1250's."""
    return {name: width for names, width in table.items() for name in names.split()}


_WORDS = _spelt({"dword b32": Width(4), "dwordx2 b64": Width(8), "dwordx3 b96": Width(12), "dwordx4 b128": Width(16)})
_LOADS = _WORDS | _spelt(
    {
        "ubyte u8": Width(1),
        "sbyte i8": Width(1, is_signed=True),
        "ushort u16": Width(2),
        "sshort i16": Width(2, is_signed=True),
        "ubyte_d16 d16_u8": Width(1, half=0),
        "ubyte_d16_hi d16_hi_u8": Width(1, half=1),
        "short_d16 d16_b16": Width(2, half=0),
        "short_d16_hi d16_hi_b16": Width(2, half=1),
    }
)
_STORES = _WORDS | _spelt(
    {
        "byte b8": Width(1),
        "short b16": Width(2),
        "byte_d16_hi d16_hi_b8": Width(1, half=1),
        "short_d16_hi d16_hi_b16": Width(2, half=1),
    }
)
_SCALAR_LOADS = {
    **{name: _WORDS[name] for name in _WORDS if name != "dwordx3"},
    **{name: _LOADS[name] for name in ("u8", "i8", "u16", "i16")},
    **_spelt({"dwordx8 b256": Width(32), "dwordx16 b512": Width(64)}),
}
_GFX9_ATOMICS = {
    "sub": "sub_u32",
    **{
        f"{name}{suffix}": f"{meaning}{size}"
        for name, meaning in {
            "add": "add_u",
            "smin": "min_i",
            "umin": "min_u",
            "smax": "max_i",
            "umax": "max_u",
        }.items()
        for suffix, size in (("", 32), ("_x2", 64))
    },
    **{
        f"{name}{suffix}": f"{name}_b{size}"
        for name in ("and", "or", "xor", "swap", "cmpswap")
        for suffix, size in (("", 32), ("_x2", 64))
    },
}
_ATOMICS = ATOMICS | {name: ATOMICS[meaning] for name, meaning in _GFX9_ATOMICS.items()}
_ASYNC = ("b8", "b32", "b64", "b128")

DECODERS: dict[str, Decoder] = {
    **{f"s_load_{name}": partial(_decode_scalar_load, width) for name, width in _SCALAR_LOADS.items()},
    **{f"scratch_load_{name}": partial(_decode_scratch_load, width) for name, width in _LOADS.items()},
    **{f"scratch_store_{name}": partial(_decode_scratch_store, width) for name, width in _STORES.items()},
    **{
        f"global_load_lds_{name}": partial(_decode_load_to_lds, _GLOBAL, _LOADS[name])
        for name in ("ubyte", "ushort", "dword", "dwordx3", "dwordx4")
    },
    **{f"global_load_async_to_lds_{name}": partial(_decode_async_load, _STORES[name]) for name in _ASYNC},
    **{f"global_store_async_from_lds_{name}": partial(_decode_async_store, _STORES[name]) for name in _ASYNC},
}
for _prefix, _space in (("global", _GLOBAL), ("buffer", _BUFFER)):
    DECODERS |= {f"{_prefix}_load_{name}": partial(_decode_load, _space, width) for name, width in _LOADS.items()}
    DECODERS |= {f"{_prefix}_store_{name}": partial(_decode_store, _space, width) for name, width in _STORES.items()}
    DECODERS |= {f"{_prefix}_atomic_{name}": partial(_decode_atomic, _space, one) for name, one in _ATOMICS.items()}
