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
    """The compiler's process starts only when first needed."""

    def __init__(self) -> None:
        self._builder: Any = None
        self._rejected: set[tuple[str, tuple[str, str]]] = set()

    def close(self) -> None:
        if self._builder:
            self._builder.close()

    def on(self, error: Result, kernel: KernelInfo, case: Case) -> Result:
        key = (kernel.spec, symptom(error))
        if key in self._rejected:
            return error
        # By name, because compiling is built on this package.
        self._builder = self._builder or resolve_name("moeverify.compiling.builder:Builder")()
        # Another case may take another branch, so only a rejection is remembered.
        built = self._builder.build(kernel, case, error.arch)
        if built.status.is_failure:
            self._rejected.add(key)
            return error
        if built.status is Status.PASSED:
            doubt = f"It compiles for {error.arch}, so this is a defect of moeverify's interpreter, not of the kernel."
        else:
            doubt = f"This may be a defect of the interpreter, and the compiler could not be asked: {built.message}."
        return replace(error, status=Status.INVALID, message=f"{error.message}\n{doubt} A GPU can give a verdict.")
