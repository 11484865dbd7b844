"""Whether torch, Triton and the other native libraries load and fit together, and what to do if not."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from moeverify.machine.triton_install import DISTRIBUTIONS, triton_distributions, triton_folder, triton_version
from moeverify.reports.text import clipped

# In the order in which a run loads them, because two can be sound apart and clash together.
_MODULES = ("numpy", "torch", "ml_dtypes", "scipy.special", "safetensors", "psutil", "triton")
_MOST_SECONDS = 300
_MOST_TEXT = 600
_ADVICE = {
    r"Conflicting visibility of agent-\d+ between (\w+) and (\w+)": (
        "ROCm's profiler wants the lists of GPUs to agree. Give {1} the value of {0}, or unset it"
    ),
    r"Sequence '[^']*' in (\w+)=.* not recognized": (
        "ROCm's profiler takes only indices and UUIDs in {0}. To hide every GPU, make it empty"
    ),
    r"(\S+): cannot open shared object file": "Install the package that has {0}, or add its folder to LD_LIBRARY_PATH",
    r"version `((?:GLIBC|GLIBCXX|CXXABI)_[\d.]+)' not found": (
        "It needs a C or C++ runtime with {0}. In a conda environment, an older one may hide the system's"
    ),
    r"undefined symbol": (
        "It was built against another version of a library than the one that was loaded. "
        "Look for a second ROCm, CUDA or torch in LD_LIBRARY_PATH and LD_PRELOAD"
    ),
    r"No module named '([\w.]+)'": "Install what provides {0}",
    r"SIGILL": "It was built for a newer CPU",
}

_OLDEST = (3, 5)


@dataclass(frozen=True)
class Libraries:
    # By module.
    failures: dict[str, str] = field(default_factory=dict)
    # What torch was built with, sees, and says if it sees nothing. Without torch there is no count.
    cuda: str | None = None
    hip: str | None = None
    gpu_count: int | None = None
    gpu_error: str = ""
    built_for: list[str] = field(default_factory=list)
    gpu_uuids: list[str] = field(default_factory=list)


def load_libraries() -> Libraries:
    modules = [module for module in _MODULES if module != "triton" or triton_folder()]
    facts, ending = _probed(modules)
    errors = {module: facts[key] for module in modules if (key := f"error in {module}") in facts}
    if ending:
        errors[facts.get("loading") or "Python"] = ending
    # What imports a broken library fails with it.
    causes = {error: module for module, error in reversed(errors.items())}
    failures = {module: _explained(module, error) for module, error in errors.items() if causes[error] == module}
    count = 0 if "gpu_error" in facts else facts.get("gpu_count")
    gpu_error = _one_line(facts.get("gpu_error", ""))
    built_for, uuids = facts.get("built_for", []), facts.get("gpu_uuids", [])
    return Libraries(failures, facts.get("cuda"), facts.get("hip"), count, gpu_error, built_for, uuids)


def _probed(modules: list[str]) -> tuple[dict[str, Any], str | None]:
    """What the probe noted, and how it ended if that was early."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry)}
    with NamedTemporaryFile("r") as notes:
        command = [sys.executable, "-P", str(Path(__file__).with_name("probe.py")), notes.name, *modules]
        try:
            probe = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=_MOST_SECONDS)
            ending = _ending(probe)
        except subprocess.TimeoutExpired:
            ending = f"the process did not finish within {_MOST_SECONDS} s"
        facts = {name: value for line in notes for name, value in json.loads(line).items()}
    return facts, ending if facts.get("loading", True) else None


def _ending(probe: subprocess.CompletedProcess[bytes]) -> str:
    names = {-number.value: number.name for number in signal.Signals}
    end = f"died of {names[probe.returncode]}" if probe.returncode in names else f"exited with {probe.returncode}"
    printed = probe.stderr.decode(errors="replace").strip()
    # A library that aborts may follow its reason with a long stack.
    reasons = [line for line in printed.splitlines() if any(re.search(cause, line) for cause in _ADVICE)]
    printed = (reasons[-1] if reasons else printed)[-_MOST_TEXT // 2 :]
    return f"the process {end}, after printing: {printed}" if printed else f"the process {end}"


def _explained(module: str, error: str) -> str:
    fitting = (text.format(*found.groups()) for cause, text in _ADVICE.items() if (found := re.search(cause, error)))
    advice = next(fitting, "Check the GPU's driver" if module == "torch.cuda" else "Reinstall it")
    return f"{module} fails to load: {_one_line(error)}. {advice}"


def _one_line(text: str) -> str:
    return clipped(" ".join(text.split()), _MOST_TEXT).rstrip(".")


def triton_problems() -> Iterator[str]:
    found, folder, version = triton_distributions(), triton_folder(), triton_version()
    names = " ".join(distribution.name for distribution in found)
    wanted, oldest = _wanted_by_torch(), ".".join(map(str, _OLDEST))
    install = f"`pip install '{wanted}'`, from torch's own index" if wanted else f"`pip install 'triton>={oldest}'`"
    if found and folder is None:
        yield (
            f"{' and '.join(map(str, found))} is listed as installed, but the module `triton` is gone, as it is after "
            f"one of two Tritons is uninstalled. Run `pip uninstall {names}`, then {install}"
        )
    elif folder is None:
        yield f"Triton is not installed, and the built-in kernels need it. Run {install}"
    elif len({distribution.folder for distribution in found}) < len(found):
        yield (
            f"{' and '.join(map(str, found))} overwrite each other's files. Run `pip uninstall {names}`, then {install}"
        )
    elif len(found) > 1:
        places = " and ".join(f"{distribution} in {distribution.folder}" for distribution in found)
        yield f"{places} clash: the module in {folder} hides any other. Keep only {wanted or 'one'}"
    if (release := re.match(r"(\d+)\.(\d+)", version or "")) and tuple(map(int, release.groups())) < _OLDEST:
        yield f"Triton {version} is too old: moeverify needs {oldest} or later"


def _wanted_by_torch() -> str | None:
    """A GPU build of torch names the Triton that it was built with."""
    with suppress(metadata.PackageNotFoundError):
        for line in metadata.requires("torch") or ():
            requirement = re.sub(r"[\s()]", "", line.partition(";")[0])
            if re.split(r"[^\w-]", requirement)[0].replace("_", "-") in DISTRIBUTIONS:
                return requirement
    return None
