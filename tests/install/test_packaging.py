"""The wheel, the sdist and the git URL, each used from outside the checkout. Nothing here needs a network."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / package for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
FEW_CASES = {"op": "reduce", "suite": "smoke", "shard": "1/3"}


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder):
    """It borrows this one's libraries. Paths in a .pth file are not searched for others, so not its editable ones."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    libraries = [entry for entry in sys.path if entry and not any(Path(entry) == it.parent for it in PACKAGES)]
    (site / "borrowed.pth").write_text("\n".join(libraries))
    return folder / "bin", site


def install(programs, requirement):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(programs, programs / "python", "-m", "pip", "install", "--no-cache-dir", *options, requirement)


def shipped(roots):
    files = ((root, file) for root in roots for file in root.rglob("*") if file.is_file())
    return {str(file.relative_to(root.parent)) for root, file in files if "__pycache__" not in file.parts}


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit, so that a file that git ignores is missed here too."""
    if not (find_spec("hatchling") and find_spec("pip") and shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs hatchling, pip, git and a clone")
    copy = tmp_path / "repository"
    for name in run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run(copy, "git", "init")
    run(copy, "git", "add", ".")
    run(copy, "git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "--no-verify", "-m", "all")
    return copy


def only_run(project):
    (folder,) = (project / "reports" / "runs").iterdir()
    results = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    assert {row["status"] for row in results} == {"passed"}
    assert "<script" in (folder / "report.html").read_text()
    header = json.loads((folder / "run.json").read_text())
    shutil.rmtree(folder)
    return header


def test_a_wheel_built_from_the_sdist_runs_both_ways(repository, tmp_path):
    project = tmp_path / "project"
    programs, site = new_environment(project / "env")
    run(repository, programs / "python", "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    run(
        next((tmp_path / "sdist").iterdir()),
        programs / "python",
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        tmp_path,
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == shipped(PACKAGES)
    install(programs, wheel)
    for package in PACKAGES:
        where = f"import importlib.util as u; print(u.find_spec('{package.name}').origin)"
        assert Path(run(project, programs / "python", "-c", where).strip()).is_relative_to(site)

    run(project, programs / "moeverify", "run", "-n1", *(f"--{name}={value}" for name, value in FEW_CASES.items()))
    by_command = only_run(project)
    options = ["-n", "auto", "--maxprocesses=2", *(f"--moe-{name}={value}" for name, value in FEW_CASES.items())]
    run(project, programs / "python", "-m", "pytest", "--pyargs", "moeverify_suites", *options)
    assert only_run(project)["planned"] == by_command["planned"]
    assert by_command["commit"] is None


def test_a_git_url_installs_the_same_files(repository, tmp_path):
    programs, site = new_environment(tmp_path / "env")
    install(programs, f"git+file://{repository}")
    assert shipped(site / package.name for package in PACKAGES) == shipped(PACKAGES)
    assert run(tmp_path, programs / "moeverify", "list", "--suite=smoke", "--op=wgrad").startswith("wgrad:")


def test_every_library_that_is_imported_is_declared():
    nodes = (node for it in PACKAGES for file in it.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    imported = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    requirements = [*PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"]["triton"]]
    declared = {re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements}
    # pytest-xdist is used through its hooks.
    assert imported - sys.stdlib_module_names - {package.name for package in PACKAGES} == declared - {"pytest_xdist"}


def test_help_imports_only_the_command_line(moeverify):
    run = moeverify("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +([\w.]+)$", run.stderr, re.MULTILINE))
    assert (run.returncode, "moeverify.cli.doctor" in imported) == (0, True)
    assert not re.search(r"\.\.\.$", run.stdout.partition("Commands:")[2], re.MULTILINE)
    heavy = {re.match(r"[\w-]+", it)[0].replace("-", "_") for it in PROJECT["project"]["dependencies"]} - {"typer"}
    assert not imported & {*heavy, "triton", "moeverify.child", "moeverify.results"}
