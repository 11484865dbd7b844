"""Running the small kernels with known answers that come before any verdict."""

from collections.abc import Callable, Iterator

from moeverify.outcome import Finding


def failures_of(*probes: Callable[[], bool]) -> Iterator[str]:
    for probe in probes:
        name = probe.__name__.strip("_").replace("_", " ")
        try:
            if not probe():
                yield f"{name}: wrong result"
        except Finding as finding:
            yield f"{name}: {finding.message}"
        except Exception as error:
            yield f"{name}: {error!r}"
