"""What is wrong with the Triton that is installed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from moeverify.execution.triton_install import DISTRIBUTIONS, triton_distributions, triton_folder, triton_version

_OLDEST = (3, 5)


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
