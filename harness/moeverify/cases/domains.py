"""The values that a field of a case may take, and which of them are worth trying."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from moeverify.errors import UsageError, unknown
from moeverify.formats import operand_format

DOMAIN = "domain"

_FLAG_WORDS = {"0": False, "1": True, "false": False, "true": True}
_SETTING = r"([A-Za-z_][A-Za-z0-9_]{0,40}):([0-9]{1,9})"


@dataclass(frozen=True, kw_only=True)
class Domain:
    """`levels` are crossed with the other fields' levels, and `edges` are tried one at a time.

    An `option` reaches the kernel under the field's name, so only a kernel that names it can be tested on it.
    A field that is `declared` keeps its default unless a kernel's declaration asks for another value.
    """

    levels: tuple[Any, ...] = ()
    edges: tuple[Any, ...] = ()
    option: bool = False
    declared: bool = False
    always_printed: bool = False

    def allows(self, value: Any) -> bool:
        try:
            self.check("", value)
        except UsageError:
            return False
        return True

    def pinned(self, value: Any) -> "Domain":
        """The domain of a field that an op lacks: one value, never printed and never varied."""
        return Choice(choices=(value,))

    def parse(self, name: str, text: str) -> Any:
        raise NotImplementedError

    def check(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def format(self, value: Any) -> str:
        return str(value)

    def as_argument(self, value: Any) -> Any:
        """What a kernel gets for an option."""
        return value

    def field(self, default: Any) -> Any:
        return field(default=default, metadata={DOMAIN: self})


@dataclass(frozen=True, kw_only=True)
class Integer(Domain):
    least: int = 0
    most: int
    step: int = 1

    def parse(self, name: str, text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,20}", text):
            raise UsageError(f"{name} must be a whole number, not {text!r}")
        return int(text)

    def check(self, name: str, value: int) -> None:
        if not self.least <= value <= self.most:
            raise UsageError(f"{name} must be from {self.least} to {self.most}, not {value}")
        if value % self.step:
            below = value // self.step * self.step
            nearest = f"the nearest are {below} and {below + self.step}"
            raise UsageError(f"{name} must be a multiple of {self.step}, not {value}; {nearest}")


@dataclass(frozen=True, kw_only=True)
class Size(Integer):
    least: int = 1
    most: int = 1 << 20
    always_printed: bool = True

    def pinned(self, value: int) -> "Size":
        return Size(least=value, most=value, always_printed=False)


@dataclass(frozen=True, kw_only=True)
class Choice(Domain):
    choices: tuple[Any, ...]
    # Further values that no suite tries unless a kernel pins them, so that none is missed where it is not tried.
    on_request: tuple[Any, ...] = ()

    def parse(self, name: str, text: str) -> Any:
        return {str(choice): choice for choice in (*self.choices, *self.on_request)}.get(text.lower(), text)

    def check(self, name: str, value: Any) -> None:
        if value not in self.choices and value not in self.on_request:
            raise unknown(name, str(value), map(str, (*self.choices, *self.on_request)))


@dataclass(frozen=True, kw_only=True)
class Boolean(Choice):
    choices: tuple[Any, ...] = (False, True)
    levels: tuple[Any, ...] = (False, True)

    def parse(self, name: str, text: str) -> bool:
        if text.lower() not in _FLAG_WORDS:
            raise UsageError(f"{name} must be 0 or 1, not {text!r}")
        return _FLAG_WORDS[text.lower()]

    def format(self, value: bool) -> str:
        return str(int(value))


@dataclass(frozen=True, kw_only=True)
class Real(Domain):
    least: float
    most: float
    optional: bool = False

    def parse(self, name: str, text: str) -> float | None:
        if self.optional and text.lower() == "none":
            return None
        try:
            return float(text)
        except ValueError:
            raise UsageError(f"{name} must be a number, not {text!r}") from None

    def check(self, name: str, value: float | None) -> None:
        if value is not None and (math.isnan(value) or not self.least <= value <= self.most):
            raise UsageError(f"{name} must be from {self.least:g} to {self.most:g}, not {value}")

    def format(self, value: float | None) -> str:
        return repr(value).removesuffix(".0").lower()


@dataclass(frozen=True, kw_only=True)
class FormatName(Domain):
    option: bool = True
    declared: bool = True

    def parse(self, name: str, text: str) -> str:
        return operand_format(text.lower()).name

    def check(self, name: str, value: str | None) -> None:
        if value:
            operand_format(str(value))


@dataclass(frozen=True, kw_only=True)
class TileConfig(Domain):
    """A row of a tuned table, such as BLOCK_SIZE_N:64+num_warps:4, or None."""

    option: bool = True

    def parse(self, name: str, text: str) -> str | None:
        return None if text.lower() == "none" else "+".join(sorted(text.split("+")))

    def check(self, name: str, value: str | None) -> None:
        if value is not None and not all(re.fullmatch(_SETTING, entry) for entry in value.split("+")):
            raise UsageError(f"{name} must be whole numbers by name, as in BLOCK_SIZE_N:64+num_warps:4, not {value!r}")

    def format(self, value: str | None) -> str:
        return value or "none"

    def as_argument(self, value: str | None) -> dict[str, int] | None:
        return None if value is None else {key: int(number) for key, number in re.findall(_SETTING, value)}


def every(*choices: Any, **more: Any) -> Choice:
    """A choice whose values are all crossed with the other fields."""
    return Choice(choices=choices, levels=choices, **more)


def around(*multiples: int) -> tuple[int, ...]:
    return tuple(multiple + step for multiple in multiples for step in (-1, 0, 1))
