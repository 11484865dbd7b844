"""The hardware and software that a run used."""

from dataclasses import dataclass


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
    # A warning in whole sentences, if there is a GPU that torch cannot see and the user did not hide.
    unused_gpu: str = ""
