"""Reading assembly text: a kernel's directives, its lines of code, and the parts of one instruction."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from pathlib import PurePath
from typing import Any, Literal

from moeverify.simulator.chips import Chip
from moeverify.simulator.outcome import Unsupported

# Special registers, by their numbers in the scalar file. `null` takes two numbers of its own, to serve as a pair.
VCC, TTMP, M0, EXEC, NULL = 106, 108, 124, 126, 128
SCALAR_REGISTERS = NULL + 2
# gfx9 has 256 vector registers of each kind, so here its accumulators can simply follow the others.
_FIRST_ACCUMULATOR = 256

_SPECIAL = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "null": (NULL, 2),
}
_REGISTER = re.compile(r"([vsa]|ttmp)(?:(\d+)|\[(\d+)(?::(\d+))?\])(?:\.([lh]))?")
_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]+|0|[1-9]\d*)")
_FLOAT = re.compile(r"-?\d+\.\d+")
_WRAPPED = re.compile(r"(neg|abs|sext|lit|lit64)\((.*)\)")
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_MODIFIER = re.compile(r"(\w+)(?::(.+)|\((.*)\))?")
_ENCODING = re.compile(r"(\w+?)(?:_e32|_e64)?(?:_(sdwa|dpp))?")
# gfx1250 reaches registers above 255 through a mode. LLVM prints the one that it means in a comment.
_HIGH_REGISTER = re.compile(r"v(?:\d+|\[\d+:\d+\])(?:\.[lh])? /\*(v[^*]+)\*/")
_COMMENT = re.compile(r"/\*.*?\*/|;.*|//.*")
# These put nothing in the code but padding. Any other could, as `.long` and `.rept` do.
_INERT_DIRECTIVE = re.compile(
    r"\.(amdgcn_target|amdhsa_\w+|text|globl|protected|p2align|type|size|cfi_\w+|file|section)\b"
)


@dataclass(frozen=True)
class Operand:
    text: str
    kind: Literal["vector", "scalar", "constant", "label", "off"]
    first: int = 0
    count: int = 0
    value: int | float = 0
    # 0 or 1, for a register that is written `v0.l` or `v0.h`.
    half: int | None = None
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    @property
    def is_modified(self) -> bool:
        return self.negated or self.absolute or self.sign_extended

    @property
    def bits(self) -> int:
        """Its registers as a set, with a bit for each half of one. The scalar file comes first."""
        if self.kind == "scalar" and self.first == NULL:
            return 0
        start = 2 * (self.first + (SCALAR_REGISTERS if self.kind == "vector" else 0))
        return ((1 << 2 * self.count) - 1) << start if self.half is None else 1 << (start + self.half)


def bits_of(operands: Iterable[Operand]) -> int:
    return reduce(or_, (operand.bits for operand in operands), 0)


class Instruction:
    """A decoder takes the modifiers that it knows. If any is left, the instruction is refused."""

    def __init__(self, text: str, chip: Chip, is_inline: bool = False) -> None:
        self.chip, self.is_inline = chip, is_inline
        name, _, rest = text.partition(" ")
        spelling = _ENCODING.fullmatch(name.lower())
        if spelling is None:
            raise Unsupported(f"the statement `{text}`")
        self.opcode: str = spelling[1]
        self.operands: list[Operand] = []
        # An encoding is taken like any other modifier.
        self.modifiers: dict[str, Any] = {spelling[2]: True} if spelling[2] else {}
        for token in _TOKEN.findall(rest):
            if operand := _operand(token):
                self.operands.append(operand)
            elif modifier := _MODIFIER.fullmatch(token):
                self.modifiers[modifier[1]] = _modifier_value(modifier[2] or modifier[3])
            elif token not in ("|", "&"):  # These may join modifiers.
                raise Unsupported(f"the operand `{token}` of {self.opcode}")
        # The registers that must not be waiting for a load when it runs.
        self.needs = bits_of(self.operands)

    def take(self, modifier: str, default: Any = None) -> Any:
        return self.modifiers.pop(modifier, default)

    def ignore(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.take(modifier)

    def expect(self, count: int) -> list[Operand]:
        if len(self.operands) != count:
            raise Unsupported(f"{self.opcode} with {len(self.operands)} operands")
        return list(self.operands)

    def loads_first_operand(self) -> int:
        """The registers that it fills. Loads return in order, so one may follow another into the same register."""
        self.needs = bits_of(self.operands[1:])
        return self.operands[0].bits


def _operand(text: str) -> Operand | None:
    if register := _REGISTER.fullmatch(text):
        bank, low = register[1], int(register[2] or register[3])
        first, count = low + {"a": _FIRST_ACCUMULATOR, "ttmp": TTMP}.get(bank, 0), int(register[4] or low) - low + 1
        half = "lh".index(register[5]) if register[5] else None
        return Operand(text, "vector" if bank in "va" else "scalar", first, count, half=half)
    if text in _SPECIAL:
        return Operand(text, "scalar", *_SPECIAL[text])
    if _INTEGER.fullmatch(text):
        return Operand(text, "constant", value=int(text, 0))
    if _FLOAT.fullmatch(text):
        return Operand(text, "constant", value=float(text))
    if text == "off":
        return Operand(text, "off")
    if text.startswith(".L"):
        return Operand(text, "label")
    return _modified_operand(text)


def _modified_operand(text: str) -> Operand | None:
    if text.startswith("-"):
        wrapper, inside = "neg", text[1:]
    elif text.startswith("|") and text.endswith("|"):
        wrapper, inside = "abs", text[1:-1]
    elif wrapped := _WRAPPED.fullmatch(text):
        wrapper, inside = wrapped.groups()
    else:
        return None
    inner = _operand(inside)
    flags: dict[str, Any] = {"neg": {"negated": True}, "abs": {"absolute": True}, "sext": {"sign_extended": True}}
    return inner and replace(inner, text=text, **flags.get(wrapper, {}))


def _modifier_value(text: str | None) -> Any:
    if text is None:
        return True
    if text.startswith("["):
        return [int(number) for number in text[1:-1].split(",")]
    return int(text, 0) if _INTEGER.fullmatch(text) else text


@dataclass(frozen=True)
class Line:
    text: str
    # The Python file and line that it was compiled from.
    source: str
    is_inline: bool


@dataclass(frozen=True)
class Argument:
    offset: int
    size: int
    kind: str


class Program:
    """One kernel. Its lines are parsed only when they are reached, so that dead code cannot have it refused."""

    def __init__(self, text: str, chip: Chip) -> None:
        self.chip = chip
        code, _, description = text.partition(".amdhsa_kernel")
        self._directives = {name: int(n) for name, n in re.findall(r"\.amdhsa_(\w+) (\d+)\s*$", description, re.M)}
        listed = re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", description)
        self.arguments = [Argument(int(offset), int(size), kind) for offset, size, kind in listed]
        self.lines: list[Line] = []
        self.labels: dict[str, int] = {}
        self._read(code)
        self.swaps_words = "atomic_cmpswap" in code
        # A function that is not inlined comes before the kernel.
        self.entry = self.labels.get(description.split(maxsplit=1)[0], 0) if description else 0

    def directive(self, name: str, default: int = 0) -> int:
        return self._directives.get(name, default)

    def _read(self, code: str) -> None:
        files = {n: PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+) (?:"[^"]*" )?"([^"]*)"', code)}
        source, is_inline = "an unknown line", False
        for raw in _HIGH_REGISTER.sub(r"\1", code).splitlines():
            if "#ASM" in raw:
                is_inline = "#ASMSTART" in raw
            words = _COMMENT.sub("", raw).split()
            if words and words[0].endswith(":"):
                self.labels[words.pop(0)[:-1]] = len(self.lines)
            if not words:
                continue
            if words[0] == ".loc":
                # Line 0 marks code that the compiler has merged from several.
                source = source if words[2] == "0" else f"{files.get(words[1])}:{words[2]}"
            elif not _INERT_DIRECTIVE.match(words[0]):
                self.lines.append(Line(" ".join(words), source, is_inline))
