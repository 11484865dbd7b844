"""A kernel's configs as JSON text, which is how they cross processes and enter tables."""

import json

from moeverify.cases.case import Case
from moeverify.errors import UsageError
from moeverify.execution.loading import LoadedKernel


def config_text(config: object) -> str:
    return json.dumps(config, sort_keys=True, allow_nan=False)


def declared_configs(kernel: LoadedKernel) -> dict[str, object]:
    """By their texts. One that JSON cannot hold goes by its place in the list."""
    found = {}
    for index, config in enumerate(kernel.declaration.configs):
        try:
            found[config_text(config)] = config
        except (TypeError, ValueError):
            found[config_text(f"configs[{index}]")] = config
    return found


def candidates_for(kernel: LoadedKernel, case: Case) -> list[str]:
    offered = kernel.declaration.candidates
    if not offered:
        return list(declared_configs(kernel))
    texts = []
    for config in offered(case) if callable(offered) else offered:
        try:
            texts.append(config_text(config))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{kernel.spec} offers the candidate {config!r}, which JSON cannot hold: {error}"
            ) from None
    return list(dict.fromkeys(texts))


def configured(kernel: LoadedKernel, text: str | None) -> LoadedKernel:
    """A candidate reaches the kernel as it will come back from a table, with lists for tuples."""
    return kernel if text is None else kernel.under(declared_configs(kernel).get(text, json.loads(text)))
