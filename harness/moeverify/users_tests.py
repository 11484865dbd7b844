"""Checking a kernel among a user's own tests. Nothing is loaded until pytest collects the test."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeverify.errors import UsageError

# The plugin finds a Subject under this attribute of a test, and supplies this argument.
SUBJECT_ATTRIBUTE = "moeverify_subject"
CHECK_ARGUMENT = "moeverify_check"
# What a verdict rests on travels in the report of its test, under this name.
REMARK_PROPERTY = "moeverify_remark"


@dataclass(frozen=True)
class Subject:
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

    setattr(test, SUBJECT_ATTRIBUTE, Subject(kernel if isinstance(kernel, str) else _spec_of(kernel), op, suite, ids))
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
