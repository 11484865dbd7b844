"""The operations. Each is a subpackage, found by name, so that adding one changes nothing else.

An op has two halves. Its `__init__` defines `OP` and its `Case`, with the fields and the slots, and does not import
torch. Its `problem` module defines `PROBLEM`, which draws a case's tensors, gives the expected values and lists the
faults peculiar to the op. Begin with `problem.Problem`, and then read `dgrad`. A subpackage whose name begins with an
underscore holds what a family of ops shares.
"""

import pkgutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from moeverify.cases.case import Case
from moeverify.errors import UsageError, unknown
from moeverify.routing import ROUTING


@dataclass(frozen=True)
class Op:
    case_type: type[Case]
    # Its kernel in moeverify_kernels.
    built_in: str
    # What a kernel may name besides the operands, the options and the routing.
    other_arguments: tuple[str, ...] = ()
    routing_arguments: tuple[str, ...] = ROUTING
    # If it is no step of a `Layer`: the sizes, as in an id, at which it is timed, compiled and run nightly.
    production_shapes: tuple[str, ...] = ()
    # Those that a kernel may declare.
    conventions: tuple[str, ...] = ()


@cache
def op_names() -> tuple[str, ...]:
    found = pkgutil.iter_modules(__path__)
    return tuple(sorted(module.name for module in found if module.ispkg and not module.name.startswith("_")))


def op_named(name: str) -> Op:
    if name not in op_names():
        raise unknown("op", name, op_names())
    found: Op = import_module(f"{__name__}.{name}").OP
    return found


def case_type(op: str) -> type[Case]:
    return op_named(op).case_type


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
