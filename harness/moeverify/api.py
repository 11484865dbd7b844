"""What a user's own code calls. torch and pytest are imported only when they are needed."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar

from moeverify.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

# The plugin finds a TestedKernel under this attribute of a test, and supplies this argument.
SUBJECT_ATTRIBUTE = "moeverify_subject"
CHECK_ARGUMENT = "moeverify_check"
# What a verdict rests on travels in the report of its test, under this name.
REMARK_PROPERTY = "moeverify_remark"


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
    accumulate, extra_roundings: as for `kernel`. Its conventions, such as `bias_at`, may stand among the arguments.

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


@dataclass(frozen=True)
class TestedKernel:
    spec: str
    op: str | None
    suite: str | None
    case_ids: Sequence[str]

    def spec_from(self, folder: Path) -> str:
        """A test must not depend on where pytest was started."""
        location, _, name = self.spec.rpartition(":")
        return f"{(folder / Path(location).expanduser()).resolve()}:{name}" if location.endswith(".py") else self.spec


def as_test(
    kernel: str | Callable[..., Any], *, op: str | None = None, suite: str | None = None, cases: Iterable[str] = ()
) -> Callable[..., None]:
    """A pytest test that checks the kernel, once for each case: `test_mine = as_test("mine.py:wgrad")`.

    kernel: a spec as for `moeverify run`, with a path counted from the test's folder, or the function itself.
    op: by default it is told from the kernel's declaration or signature.
    suite: "smoke", "standard", "models" or "nightly". By default "standard", unless there are cases.
    cases: the ids of cases to check.
    """
    ids = list(cases)
    if isinstance(cases, str) or not all(isinstance(case, str) for case in ids):
        raise UsageError(f"cases must be a list of case ids, not {cases!r}")

    # The first parameter is for `self`, if the test is put in a class.
    def test(_: object = None, /, *, moeverify_check: Callable[[Any], None], request: Any) -> None:
        moeverify_check(request.node)

    setattr(
        test, SUBJECT_ATTRIBUTE, TestedKernel(kernel if isinstance(kernel, str) else _spec_of(kernel), op, suite, ids)
    )
    return test


def _spec_of(kernel: Callable[..., Any]) -> str:
    """Another process runs the kernel, so its name must lead to this very function, and not to one that it wraps."""
    module, name = sys.modules.get(getattr(kernel, "__module__", "")), getattr(kernel, "__qualname__", "")
    file = getattr(module, "__file__", None)
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not file or found is not kernel:
        advice = "Define it at the top of a module, or give a spec such as 'file.py:name'"
        raise UsageError(f"another process cannot find {kernel!r} by its name. {advice}")
    return f"{Path(file).resolve()}:{name}"
