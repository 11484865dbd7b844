"""Whose fault an exception in Triton's interpreter is. The compiler says what the language allows, so it is asked."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from moeverify.cases.case import Case
from moeverify.outcome import Status
from moeverify.results.grouping import symptom
from moeverify.results.kernel_info import KernelInfo
from moeverify.results.result import Result


class SecondOpinion:
    """The compiler's process starts only when first needed, and is asked once about each error."""

    def __init__(self) -> None:
        self._builder: Any = None
        self._builds: dict[tuple[str, tuple[str, str]], Result] = {}

    def close(self) -> None:
        if self._builder:
            self._builder.close()

    def on(self, error: Result, kernel: KernelInfo, case: Case) -> Result:
        if (key := (kernel.spec, symptom(error))) not in self._builds:
            # By name, because compiling is built on this package.
            self._builder = self._builder or resolve_name("moeverify.compiling.builder:Builder")()
            self._builds[key] = self._builder.build(kernel, case, error.arch)
        built = self._builds[key]
        if built.status.is_failure:
            return error
        if built.status is Status.PASSED:
            doubt = f"It compiles for {error.arch}, so this is a defect of moeverify's interpreter, not of the kernel."
        else:
            doubt = f"This may be a defect of the interpreter, and the compiler could not be asked: {built.message}."
        return replace(error, status=Status.INVALID, message=f"{error.message}\n{doubt} A GPU can give a verdict.")
