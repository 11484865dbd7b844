import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner

ROOT = Path(__file__).parents[1]
SUBJECTS = ROOT / "tests" / "subjects"

# Workers already fill the cores, and thread pools that compete for them are many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def aiter_data():
    folder = os.environ.get("MOEVERIFY_AITER_DATA")
    if not folder:
        pytest.skip("MOEVERIFY_AITER_DATA does not name a folder with aiter's known answers and tables")
    return Path(folder)


@pytest.fixture(scope="session")
def machine():
    with closing(Planner(Conditions())) as planner:
        return planner.machine


@pytest.fixture(autouse=True)
def _skip_without_gpu(request):
    if request.node.get_closest_marker("gpu") and not request.getfixturevalue("machine").gpus:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def checker(machine):
    """On the GPU if there is one."""
    with closing(Checker(machine, Conditions())) as checker:
        yield checker


@pytest.fixture(scope="session")
def cpu_checker(machine):
    with closing(Checker(replace(machine, gpus=[]), Conditions())) as checker:
        yield checker


@pytest.fixture(scope="session")
def subject():
    """The spec of a kernel in tests/subjects, from `file:name`."""
    return lambda name: str(SUBJECTS / name.replace(":", ".py:")) if re.match(r"\w+:", name) else name


@pytest.fixture
def check(checker, subject):
    def check(name, case_id, using=checker, **extras):
        return using.check(using.describe(subject(name)), parse_case(case_id), **extras)

    return check


class Command:
    """Runs the command line from the bare checkout, in a scratch folder."""

    def __init__(self, folder):
        self.folder = folder
        self.program = [sys.executable, str(ROOT / "harness")]

    def __call__(self, *arguments, **environment):
        command = [*self.program, *map(str, arguments)]
        environment = {**os.environ, **environment}
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=900)

    def results(self, out="out"):
        return [json.loads(line) for line in (self.folder / out / "results.jsonl").read_text().splitlines()]


@pytest.fixture
def moeverify(tmp_path):
    return Command(tmp_path)
