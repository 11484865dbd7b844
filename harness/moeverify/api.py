"""What a user's own code calls. torch, pandas and pytest are imported only when they are needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from moeverify.errors import UsageError

if TYPE_CHECKING:
    from pandas import DataFrame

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


def run(
    *kernels: str | Callable[..., Any],
    op: str | None = None,
    suite: str | None = None,
    cases: Iterable[str] = (),
    arch: str | None = None,
    simulate: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> DataFrame:
    """Check kernels as `moeverify run` does. It prints the summary, writes a run folder, and returns its `results`.

    kernels: functions, or specs such as "file.py:name". Several are compared with each other too.
    op: by default it is told from each kernel's declaration or signature.
    suite: "smoke", "standard", "models" or "nightly". By default "standard", unless there are cases.
    cases: the ids of cases to check.
    arch: the architecture whose number formats to use, or whose compiled code to `simulate` on the CPU.
    out: the run folder. By default a new one in reports/runs.

    A kernel's failure is a row, and not an exception. If the verdict is incomplete there is a RuntimeWarning, and if
    the run cannot start, a ValueError. Kernels run in other processes, which import their files. So in a script that
    defines its kernel, make this call under `if __name__ == "__main__":`.
    """
    if not kernels:
        raise UsageError("name a kernel to check, as in moeverify.run('my_kernels.py:wgrad')")
    single = {"op": op, "suite": suite, "arch": arch, "simulate": bool(simulate)}
    options = {"case": _case_ids(cases), **{name: [value] for name, value in single.items() if value}}
    folder = None if out is None else Path(out).expanduser()
    frame: DataFrame = resolve_name("moeverify.runner.from_python:run")(kernels, options, folder)
    return frame


def results(*runs: str | os.PathLike[str]) -> DataFrame:
    """A row for each result of these runs, nights or folders of them, the oldest run first.

    The columns are `run`, `started`, `commit` and `verdict`, which are those of the whole run; then those of
    results.csv, such as `kernel`, `status`, `relative_l2` and `microseconds`; and then each field of the case.

    Raises ValueError if a path holds no run, or a damaged one.
    """
    if not runs or not all(isinstance(path, str | os.PathLike) for path in runs):
        raise UsageError("give each folder as an argument, as in moeverify.results('reports/runs') or results(*paths)")
    frame: DataFrame = resolve_name("moeverify.reports.frames:stored_results")([Path(p).expanduser() for p in runs])
    return frame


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

    With pytest's `--moe-out DIR`, the results of all such tests are written there as one run, with its report.
    """
    ids = _case_ids(cases)

    # The first parameter is for `self`, if the test is put in a class.
    def test(_: object = None, /, *, moeverify_check: Callable[[Any], None], request: Any) -> None:
        moeverify_check(request.node)

    setattr(
        test, SUBJECT_ATTRIBUTE, TestedKernel(kernel if isinstance(kernel, str) else spec_of(kernel), op, suite, ids)
    )
    return test


def _case_ids(cases: Iterable[str]) -> list[str]:
    ids = list(cases)
    if isinstance(cases, str) or not all(isinstance(case, str) for case in ids):
        raise UsageError(f"cases must be a list of case ids, not {cases!r}")
    return ids


def spec_of(kernel: Callable[..., Any]) -> str:
    """Another process runs the kernel, so its name must lead to this very function, and not to one that it wraps."""
    module, name = sys.modules.get(getattr(kernel, "__module__", "")), getattr(kernel, "__qualname__", "")
    file = getattr(module, "__file__", None)
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not (file and Path(file).is_file()) or found is not kernel:
        advice = "Define it at the top of a module, or give a spec such as 'file.py:name'"
        raise UsageError(f"another process cannot find {kernel!r} by its name. {advice}")
    return f"{Path(file).resolve()}:{name}"
