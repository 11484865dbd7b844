"""Tasks for a child, as the harness's own are."""

from moeverify.execution.phases import Phase, users_code


def raises_after_a_call(target):
    with users_code(Phase.CALLING):
        pass
    raise KeyError("a bug of the harness")
