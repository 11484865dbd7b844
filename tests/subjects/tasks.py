"""A request for any function of the tests' own, which a child serves as it does the harness's."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from moeverify.child.phases import Phase, users_code
from moeverify.child.requests import Request


@dataclass(frozen=True)
class Call(Request[Any]):
    served_by = "tasks:serve"

    function: str
    arguments: dict[str, Any]


def call(function, **arguments):
    return Call(function, arguments)


def serve(request):
    return resolve_name(request.function)(**request.arguments)


def raises_after_a_call():
    with users_code(Phase.CALLING):
        pass
    raise KeyError("a bug of the harness")
