"""--simulate in each command, and what the reports say of it."""

import csv
import json
import os
import subprocess
import sys
import zipfile

import pytest
from triton_release import RELEASE, simulates_gfx1250

GFX = "moeverify_suites.specimens.{}.gfx_kernels:{}"
SOUND = GFX.format("sound", "reduce_in_gluon_through_lds")
NO_WAIT = GFX.format("faulty", "reduce_reads_lds_without_waiting")
CASE = "wgrad:T=9,E=3,N=32,K=32,data=exact"
NO_GPU = {"TRITON_INTERPRET": "1"}


def test_a_rise_in_work_is_a_regression_and_a_fall_is_not(moeverify, subject):
    for tile in ("64", "256"):
        options = ("--case", CASE, "--kernel", subject("tiled:wgrad"), "--arch", "gfx942", "--out", tile)
        run = moeverify("run", "--simulate", *options, TILE=tile)
        assert run.returncode == 0, run.stdout
    assert "gfx942, simulated: ran this architecture's compiled code in a simulator on a CPU" in run.stdout
    for name in ("report.html", "report.md"):
        page = (moeverify.folder / "256" / name).read_text()
        assert "counts from the simulator, and not times" in page
        assert "hazards of timing" in page
    small, large = (next(csv.DictReader((moeverify.folder / t / "work.csv").open())) for t in ("64", "256"))
    assert int(large["matrix_flops"]) == 4 * int(small["matrix_flops"])
    assert int(large["needed_flops"]) == int(small["needed_flops"]) == 2 * 9 * 2 * 32 * 32
    assert int(small["bytes_written"]) == 2 * 3 * 32 * 32
    assert moeverify.results("64")[0]["timing"] is None

    rise, fall = moeverify("compare", "64", "256"), moeverify("compare", "256", "64")
    assert (rise.returncode, fall.returncode) == (1, 0)
    assert "REGRESSED: 1 compared, 1 with more work" in rise.stdout
    assert "matrix flops" in fall.stdout


def test_a_run_that_was_simulated_unasked_is_whole_in_shards_too(moeverify):
    cases = [f"--case=reduce:T={tokens}" for tokens in range(1, 7)]
    for shard in "12":
        run = moeverify("run", "--kernel", SOUND, *cases, "--shard", f"{shard}/2", "-n1", "--out", shard, **NO_GPU)
        assert run.returncode == 0, run.stdout
    assert "gfx950, simulated" in run.stdout
    assert "gfx950, interpreted" not in run.stdout
    merged = moeverify("merge", "1", "2", "--out", "out")
    assert "PASSED: 6 passed" in merged.stdout
    assert {result["evidence"] for result in moeverify.results()} == {"simulated"}


def test_a_simulated_failure_shrinks_and_its_bundle_shows_it_again(moeverify, tmp_path):
    shrunk = moeverify("shrink", "reduce:T=5,D=8", "--kernel", NO_WAIT, "--simulate", "--bundle", "b.zip")
    assert shrunk.returncode == 1, shrunk.stderr
    assert shrunk.stdout.splitlines()[-1].startswith("reduce:T=1,")
    assert "Its reproduce.py fails here too." in shrunk.stdout
    again = moeverify("repro", "b.zip", "--kernel", NO_WAIT)
    assert again.returncode == 1
    assert "a missing wait" in again.stdout
    assert "unasked" not in again.stdout

    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    environment = {**os.environ, **NO_GPU, "PYTHONPATH": os.pathsep.join(sys.path)}
    mended = subprocess.run([sys.executable, tmp_path / "reproduce.py", SOUND], env=environment, capture_output=True)
    assert (mended.returncode, mended.stdout.splitlines()[-1]) == (0, b"PASSED")


@simulates_gfx1250
def test_pytest_simulates(moeverify):
    options = ["--moe-simulate", "--moe-arch", "gfx1250", "--moe-case", "reduce:T=3", "--moe-out", "out"]
    command = [sys.executable, "-m", "pytest", "-pmoeverify.plugin", "--pyargs", "moeverify_suites", *options]
    assert subprocess.run(command, cwd=moeverify.folder, capture_output=True).returncode == 0
    assert [(result["arch"], result["evidence"]) for result in moeverify.results()] == [("gfx1250", "simulated")]


@pytest.mark.long
@simulates_gfx1250
def test_a_simulated_night_fuzzes_and_fails_for_more_work(moeverify, subject):
    kernels = json.dumps([subject("tiled:wgrad")])
    settings = f'kernels = {kernels}\nsuites = ["smoke"]\ncompile = []\nfuzz-minutes = 0.1\nsimulate = true'
    (moeverify.folder / "pyproject.toml").write_text(f"[tool.moeverify]\n{settings}\n")
    first, second = (moeverify("nightly", "--arch", "gfx1250", TILE=tile) for tile in ("32", "128"))
    assert first.returncode == 0, first.stdout
    assert second.returncode == 1
    assert "the last good night on the simulator of gfx1250" in second.stdout
    assert "with more work" in second.stdout.splitlines()[-2]
    (fuzzed, _) = moeverify.folder.glob("reports/runs/*/steps/*fuzz/results.jsonl")
    assert {json.loads(line)["evidence"] for line in fuzzed.open()} == {"simulated"}


@pytest.mark.skipif(RELEASE >= (3, 7), reason="only an older Triton lacks them")
def test_a_triton_without_gfx1250s_matrix_instructions_is_named(moeverify):
    done = moeverify("run", "--simulate", "--arch=gfx1250", "--case=reduce:T=3", "--out=out")
    assert (done.returncode, "uses no matrix cores on this target. Upgrade it" in done.stdout) == (2, True)
