"""The hardware and software that a run used."""

from dataclasses import dataclass
from typing import Any

from moeverify.results.stored import from_known


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    memory: int
    compute_units: int
    # Stable across processes, whatever devices each of them sees.
    identity: str
    # What selects this GPU alone in the visible-device variables.
    selector: str


@dataclass(frozen=True)
class Machine:
    host: str
    cores: int
    memory: int
    gpus: list[Gpu]
    versions: dict[str, str | None]

    @staticmethod
    def from_json(row: dict[str, Any]) -> "Machine":
        return from_known(Machine, {**row, "gpus": [from_known(Gpu, gpu) for gpu in row["gpus"]]})
