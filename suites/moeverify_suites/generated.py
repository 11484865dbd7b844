"""Cases that Hypothesis drew. `python -m moeverify_suites.generated` draws them again.

They are stored because Hypothesis draws other examples in other versions, and even with other modules
loaded, while a suite must be the same on every host. `moeverify fuzz` draws fresh ones.
"""

from collections.abc import Iterator
from pathlib import Path

from moeverify.ops import case_type, op_names

_STORED = Path(__file__).with_name("generated.txt")
_SHAPES_PER_OP = 24
_EXAMPLES_PER_PROPERTY = 3
_MOST_STEPS = 100
# Hypothesis tends to vary its last example, so only one is kept from each of many short runs.
_RUN_LENGTH = 4


def generated_case_ids() -> list[str]:
    return _STORED.read_text(encoding="utf-8").split()


def _draw() -> Iterator[str]:
    from moeverify.cases import strategies

    for op in op_names():
        wanted = [strategies.cases(case_type(op), _MOST_STEPS)] * _SHAPES_PER_OP
        for name in strategies.properties_of(case_type(op)):
            wanted += [strategies.property_cases(case_type(op), _MOST_STEPS, name)] * _EXAMPLES_PER_PROPERTY
        for seed, strategy in enumerate(wanted):
            yield strategies.examples(strategy, _RUN_LENGTH, seed)[-1].id


if __name__ == "__main__":
    _STORED.write_text("".join(f"{case_id}\n" for case_id in _draw()), encoding="utf-8")
