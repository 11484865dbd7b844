"""The operations. Each is a subpackage, found by name, so that adding one changes nothing else.

Its `__init__` defines `CASE`, a subclass of Case, without importing torch. Its `problem` module defines
`PROBLEM`, a subclass of Problem.
"""

import pkgutil
from functools import cache
from importlib import import_module

from moeverify.cases.case import Case
from moeverify.errors import UsageError, unknown


@cache
def op_names() -> tuple[str, ...]:
    found = pkgutil.iter_modules(__path__)
    return tuple(sorted(module.name for module in found if module.ispkg and not module.name.startswith("_")))


def case_type(op: str) -> type[Case]:
    if op not in op_names():
        raise unknown("op", op, op_names())
    found: type[Case] = import_module(f"{__name__}.{op}").CASE
    return found


def op_of(case_id: str) -> str:
    return case_id.partition(":")[0]


def parse_case(text: str) -> Case:
    op, _, fields = text.strip().strip("'\"`").partition(":")
    try:
        if "=" in op:
            raise UsageError(f"an id begins with its op and a colon, as in wgrad:T=8. The ops: {', '.join(op_names())}")
        return case_type(op.strip()).from_fields(fields)
    except UsageError as error:
        raise UsageError(f"case {text!r}: {error}") from None
