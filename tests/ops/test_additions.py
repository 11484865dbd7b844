"""A new format and a new routing form each take one new file and one entry in a table, and then work everywhere.

The trial adds both to a copy of the harness, so neither is part of the product.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADDITIONS = ROOT / "tests" / "subjects" / "additions"
KERNELS = ADDITIONS / "kernels.py"
OPS = ("wgrad", "dgrad", "stage1", "stage2", "moe")

FORMAT = """Format(
    name="int8.row",
    operand_type="moeverify.formats.int8:Int8Operand",
    dtypes=("int8",),
    scale_dtypes=("float32",),
    bits=8,
    is_selectable=True,
),"""
FORM = """RoutingForm(
    name="grouped rows",
    rows_type="moeverify.routing.grouped:GroupedRows",
    arguments=("group_sizes", "row_weights"),
    gates="row_weights",
    sorts_rows=True,
),"""
CASE = "stage2:T=40,top_k=1,w_format=int8.row,routing=dropped,data=rounding"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with that copy, in a folder of its own."""
    folder = tmp_path_factory.mktemp("additions")
    harness = shutil.copytree(ROOT / "harness" / "moeverify", folder / "harness" / "moeverify")
    for package, file, table, entry in (
        ("formats", "int8.py", "\n_ENTRIES = (", FORMAT),
        ("routing", "grouped.py", "\nFORMS = (", FORM),
    ):
        shutil.copy(ADDITIONS / file, harness / package)
        before, after = (harness / package / "__init__.py").read_text().split(table)
        (harness / package / "__init__.py").write_text(before + table + entry + after)
    roots = [harness.parent, *(ROOT / root for root in ("suites", "references", "kernels")), ADDITIONS.parent]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, roots)), "TRITON_INTERPRET": "1"}

    def python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)

    python.folder = folder
    return python


@pytest.fixture(scope="module")
def results(python):
    done = python(ADDITIONS / "survey.py")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def command(python, *arguments):
    return python(ADDITIONS.parent / "fake_device.py", *arguments)


@pytest.mark.parametrize("kernel", [*OPS, "stage2_on_tokens"])
def test_a_sound_kernel_passes_in_the_new_format(results, kernel):
    assert [(case, message) for case, status, _, message in results[kernel] if status != "passed"] == []
    assert len(results[kernel]) >= (8 if kernel in OPS else 4)
    assert all("w_format=int8.row" in case for case, *_ in results[kernel])


@pytest.mark.parametrize("op", OPS)
def test_the_typical_faults_of_both_are_caught_and_named(results, op):
    assert [result[1:3] for result in results[f"{op}_scales"]] == [["mismatch", "wrong scales"]]
    assert [result[1:3] for result in results[f"{op}_late"]] == [["mismatch", "wrong expert"]]


def test_reordering_an_output_does_not_hide_that_it_is_overwritten(results):
    ((_, status, _, message),) = results["dgrad_reusing_its_output"]
    assert (status, "overwrote what the first had returned" in message) == ("memory", True)


def test_a_case_that_the_kernel_cannot_be_given_says_why(results):
    in_another_format, summed_by_token = results["refused"]
    assert "does not take bf16 with bf16" in in_another_format
    assert "needs top_k=1" in summed_by_token


def test_a_failure_is_shrunk_bundled_and_reproduced(python):
    faulty = f"--kernel={KERNELS}:stage2_scales"
    shrunk = command(python, "shrink", CASE, faulty)
    smallest = shrunk.stdout.splitlines()[-1]
    assert (smallest.startswith("stage2:T=1,E=1,top_k=1,"), "w_format=int8.row" in smallest) == (True, True)
    bundled = command(python, "bundle", CASE, faulty, "--out=b.zip")
    assert "Its reproduce.py fails here too" in bundled.stdout, bundled.stdout + bundled.stderr
    with zipfile.ZipFile(python.folder / "b.zip") as archive:
        archive.extractall(python.folder / "b")
    assert python("b/reproduce.py", f"{KERNELS}:stage2").stdout.endswith("PASSED\n")
    assert "cause: wrong scales" in command(python, "repro", "b.zip", faulty).stdout


def test_it_is_timed_and_reported(python):
    kernels = [f"--kernel={KERNELS}:{name}" for name in ("stage2", "stage2_late")]
    done = command(python, "bench", *kernels, f"--case={CASE}", "--seconds=0.02", "--out=out")
    assert done.returncode == 1, done.stderr
    sound, faulty = map(json.loads, (python.folder / "out" / "results.jsonl").read_text().splitlines())
    assert (faulty["status"], faulty["timing"]) == ("mismatch", None)
    assert sound["timing"]["baseline_microseconds"] > 0
    # Four experts' int8 weights and their scales, and little else.
    assert 1 < sound["timing"]["useful_bytes"] / (4 * 64 * (128 + 4)) < 1.5
    assert "w_format" in (python.folder / "out" / "results.csv").read_text().splitlines()[0]
    assert "int8.row" in (python.folder / "out" / "report.html").read_text()


def test_neither_is_part_of_the_product(moeverify):
    assert "unknown stage2 field 'w_format'" in moeverify("list", "--case", CASE).stderr
