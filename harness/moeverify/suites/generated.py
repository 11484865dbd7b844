"""Cases that Hypothesis drew. `python -m moeverify.suites.generated OP...` draws those of some ops afresh.

They are stored because Hypothesis draws other examples in other versions, and even with other modules
loaded, while a suite must be the same on every host. `moeverify fuzz` draws fresh ones.
"""

import sys
from collections.abc import Iterator

from moeverify.cases import strategies
from moeverify.ops import case_type, op_names, op_of
from moeverify.suites import GENERATED, generated_case_ids

_SHAPES_PER_OP = 24
_EXAMPLES_PER_PROPERTY = 3
_MOST_STEPS = 100
# Hypothesis tends to vary its last example, so only one is kept from each of many short runs.
_RUN_LENGTH = 4


def _draw(op: str) -> Iterator[str]:
    wanted = [strategies.cases(case_type(op), _MOST_STEPS)] * _SHAPES_PER_OP
    for name in strategies.properties_of(case_type(op)):
        wanted += [strategies.property_cases(case_type(op), _MOST_STEPS, name)] * _EXAMPLES_PER_PROPERTY
    for seed, strategy in enumerate(wanted):
        yield strategies.examples(strategy, _RUN_LENGTH, seed)[-1].id


def main(ops: list[str]) -> None:
    """The other ops keep their cases, so that their runs can still be compared."""
    kept = [case_id for case_id in generated_case_ids() if op_of(case_id) not in ops]
    drawn = [case_id for op in dict.fromkeys(ops) for case_id in _draw(op)]
    GENERATED.write_text("".join(f"{case_id}\n" for case_id in kept + drawn), encoding="utf-8")


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(op_names()):
        sys.exit(f"Name the ops to draw, from {', '.join(op_names())}.")
    main(sys.argv[1:])
