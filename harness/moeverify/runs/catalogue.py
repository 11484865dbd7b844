"""The suites and the built-in kernels. The harness finds them by name, as it does a user's kernel."""

from collections.abc import Callable, Iterable
from pkgutil import resolve_name

from moeverify.cases.case import Case
from moeverify.errors import unknown
from moeverify.ops import case_type, op_named

DEFAULT_SUITE = "standard"


def suite_cases(suite: str, op: str) -> list[Case]:
    suites: dict[str, Callable[[type[Case]], Iterable[Case]]] = resolve_name("moeverify_suites.suites:SUITES")
    if suite not in suites:
        raise unknown("suite", suite, suites)
    return list(dict.fromkeys(suites[suite](case_type(op))))


def built_in_kernel(op: str) -> str:
    return op_named(op).built_in
