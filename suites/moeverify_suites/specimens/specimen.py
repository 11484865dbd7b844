"""One entry of the catalogue."""

from dataclasses import dataclass

from moeverify.outcome import Cause


@dataclass(frozen=True)
class Specimen:
    # module:function, relative to this package.
    location: str
    op: str
    # For a faulty kernel, what is wrong. For a sound one, how it differs from the others.
    description: str
    # None for a sound kernel.
    fault_class: str | None = None
    # The id of a case of the standard suite that catches it.
    witness: str | None = None
    # What an explanation should name, if the fault gives wrong values.
    cause: Cause | None = None
    # If the fault needs more than 8 tokens or 4 experts, the fields' values at which it begins.
    threshold: str | None = None
    # The fault cannot show on a CPU, or only in the interpreter is it certain to show.
    needs_gpu: bool = False
    needs_interpreter: bool = False
    # It is code for `arch` alone, so it is simulated on every machine.
    needs_simulator: bool = False
    # The formats under which to run it, if not the machine's own.
    arch: str | None = None

    @property
    def is_in_pytorch(self) -> bool:
        return self.location.partition(".")[2].startswith("torch_")

    @property
    def spec(self) -> str:
        return f"{__package__}.{self.location}"

    @property
    def name(self) -> str:
        return self.location.partition(":")[2]
