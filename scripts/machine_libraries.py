"""The steps by which scripts/setup builds on the torch and Triton of the Python that runs this, if it has a torch.

Nothing is installed yet, so it uses only the standard library.
"""

import re
import runpy
import subprocess
import sys
import tomllib
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VENV_PYTHON = ROOT / ".venv" / "bin" / "python"


def check_versions() -> None:
    triton_version = runpy.run_path(str(ROOT / "harness/moeverify/machine/triton_install.py"))["triton_version"]
    found = {"torch": _torch_version(), "triton": triton_version() or ""}
    for requirement in [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["triton"]]:
        name, _, oldest = requirement.partition(">=")
        if (release := _release(found.get(name, ""))) and release < _release(oldest):
            sys.exit(
                f"{sys.executable} has {name} {found[name]}, and moeverify needs {oldest} or later. Nothing was "
                f"installed, because another {name} might not suit this machine's GPU. Upgrade it, or set PYTHON"
            )


def lend() -> None:
    """--system-site-packages would miss a torch that is itself in a virtual environment."""
    folders = [entry for entry in sys.path if entry.endswith("-packages")]
    site = _in_venv("import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(site, "machine.pth").write_text(f"import site; list(map(site.addsitedir, {folders!r}))\n")


def check_venv() -> None:
    """A .venv from before may have been made from another Python, or hold a copy that hides the machine's."""
    for name in ("torch", "triton"):
        if (spec := find_spec(name)) and spec.origin:
            used = _in_venv(f"import importlib.util as u; print(getattr(u.find_spec({name!r}), 'origin', None) or '')")
            if Path(used).resolve() != Path(spec.origin).resolve():
                sys.exit(
                    f".venv does not use the {name} of {sys.executable}, which is {spec.origin}, but {used or 'none'}. "
                    "Delete .venv and run scripts/setup again, or set PYTHON=.venv/bin/python to keep it as it is"
                )


def other_requirements() -> None:
    for requirement in [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]]:
        if requirement.partition(">=")[0] != "torch":
            print(requirement)


def _torch_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:  # A build that is only on the path.
        return str(import_module("torch").__version__)


def _release(version: str) -> list[int]:
    """Without the patch and what follows it, so that a vendor's 2.9.0a0+git1234 counts as 2.9."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _in_venv(code: str) -> str:
    return subprocess.run([VENV_PYTHON, "-P", "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


if __name__ == "__main__":
    steps = {
        "check-versions": check_versions,
        "lend": lend,
        "check-venv": check_venv,
        "other-requirements": other_requirements,
    }
    if sys.argv[1] == "other-requirements" or find_spec("torch"):
        steps[sys.argv[1]]()
