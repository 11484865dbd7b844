"""Checking the tensors of a user's own program. torch is imported only when these are called."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Verdict:
    """True if the output passed. As text, it is the whole explanation."""

    # "passed", "mismatch", or "invalid" if the call itself was at fault, as with wrong routing metadata.
    status: str
    cause: str | None
    message: str
    _text: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __str__(self) -> str:
        return self._text


def verify(
    output: Any,
    /,
    *,
    op: str | None = None,
    arch: str | None = None,
    accumulate: Literal["fp32", "output"] = "fp32",
    extra_roundings: int = 0,
    **arguments: Any,
) -> Verdict:
    """Judge what a kernel returned for these arguments, which have the names that a kernel would give them.

    op: by default it is told from the arguments.
    arch: the architecture that computed the output. By default that of the tensors' GPU, and for tensors on
        the CPU the widest bounds of any.
    accumulate, extra_roundings: as for `kernel`.

    Raises ValueError if the arguments do not pose a problem.
    """
    declared = {"op": op, "accumulate": accumulate, "extra_roundings": extra_roundings}
    verdict: Verdict = resolve_name("moeverify.bundles.judging:verify")(output, arguments, declared, arch)
    return verdict


def capture(kernel: Function, path: str | os.PathLike[str], *, when: int | Callable[..., bool] = 1) -> Function:
    """Wrap a kernel so that one call's arguments and output are saved as a bundle, for `moeverify repro`.

    when: the number of the call, counted from 1, or a function that chooses it. That function gets those of
        the kernel's arguments that it names.

    An existing file is never overwritten. If saving fails, there is a warning and the program goes on.
    """
    wrapped: Function = resolve_name("moeverify.bundles.capturing:capturing")(kernel, os.fspath(path), when)
    return wrapped
