"""The interpreter gives what Triton's rules give, on kernels that the compiler accepts."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def report(subject):
    def report(mode):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
        command = [sys.executable, subject("language:").rstrip(":"), mode]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        examples = json.loads(done.stdout)
        assert len(examples) > 70
        return examples

    return report


def test_each_example_gives_its_answer(report):
    examples = report("interpret")
    wrong = {
        name: example
        for name, example in examples.items()
        if example["actual"] != pytest.approx(list(map(float, example["expected"])), rel=0, abs=0, nan_ok=True)
    }
    assert wrong == {}


def test_each_example_is_legal(report):
    assert {name: rejection for name, rejection in report("compile").items() if rejection} == {}


def test_a_remembered_operation_gives_what_the_front_end_gives(subject):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, subject("recipes:").rstrip(":")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["different"] == []
    assert report["computed"] > 10_000
