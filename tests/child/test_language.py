"""The interpreter and the simulator give what Triton's rules give, on kernels that the compiler accepts."""

import json
import os
import subprocess
import sys

import pytest
from triton_release import GFX1250

LONG = pytest.mark.long


@pytest.fixture
def report(subject):
    def report(*mode):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
        command = [sys.executable, subject("language:").rstrip(":"), *mode]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        examples = json.loads(done.stdout)
        assert len(examples) > 70
        return examples

    return report


def wrong_among(examples):
    return {
        name: example
        for name, example in examples.items()
        if example["actual"] != pytest.approx(list(map(float, example["expected"])), rel=0, abs=0, nan_ok=True)
    }


def test_each_example_gives_its_answer(report):
    assert wrong_among(report("interpret")) == {}


@pytest.mark.parametrize("arch", [GFX1250, pytest.param("gfx942", marks=LONG), pytest.param("gfx950", marks=LONG)])
def test_each_examples_compiled_code_gives_its_answer(report, arch):
    wrong = wrong_among(report("simulate", arch))
    # Its value is undefined, and the interpreter makes that visible.
    del wrong["loop_variable_is_poison_after_its_loop"]
    # It computes in fp64, of which the simulator has little.
    assert "does not have the instruction" in wrong.pop("libdevice_with_a_constant")["actual"]
    if arch == "gfx1250":  # There these two convert their answers to fp64 with a dual instruction.
        for name in ("annotated_argument", "generated_kernel"):
            assert "does not have the instruction v_dual_add_f64" in wrong.pop(name)["actual"]
    if arch == "gfx942":  # Its operand takes 128 KiB of LDS, which is twice what there is.
        assert "OutOfResources(131072, 65536" in wrong.pop("equal_rows_have_equal_products")["actual"]
    # Triton cannot build a few of them for gfx1250.
    unbuilt = [name for name, example in wrong.items() if str(example["actual"]).startswith("RuntimeError")]
    assert list(wrong) == unbuilt, wrong
    assert len(unbuilt) <= 2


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
