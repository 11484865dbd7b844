"""moeverify.run and moeverify.results, as a script or a notebook calls them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import moeverify

STORED = Path(__file__).parents[1] / "stored" / "v1"
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

SCRIPT = """
import moeverify
import plain

def mine(grad, input, topk_ids, topk_weights, weight_shape):
    return plain.sound(grad, input, topk_ids, topk_weights, weight_shape)

if {guard}:
    print(list(moeverify.run(mine, cases=["wgrad:T=3"]).status))
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True)


def test_importing_moeverify_imports_neither_pandas_nor_torch():
    script = "import sys, moeverify.cli, moeverify.runner.recording; print({'pandas', 'torch'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"


def test_results_has_the_rows_and_columns_of_the_csv_with_their_types():
    shutil.copytree(STORED / "timed", "timed")
    python("-m", "moeverify", "report", "timed")
    frame, csv = moeverify.results("timed"), pd.read_csv("timed/results.csv")
    assert list(frame.columns) == ["run", "started", "commit", "verdict", *csv.columns]
    assert frame.microseconds.notna().all()
    for name in ("case", "T", "status"):
        assert list(frame[name]) == list(csv[name])
    assert list(frame.microseconds) == pytest.approx(list(csv.microseconds))
    assert (frame.started.dt.tz is not None, frame["T"].dtype.kind, frame.cause.str.len().sum()) == (True, "i", 0)


def test_a_folder_gives_each_run_and_night_in_it_once_and_in_order(tmp_path):
    shutil.copytree(STORED / "timed", "runs/a")
    shutil.copytree(STORED / "night", "runs/more/b")
    shutil.copytree(STORED / "compiled", "runs/more/b/steps/01")
    frame = moeverify.results("runs", tmp_path / "runs" / "a")
    assert frame.groupby("run").size().to_dict() == {
        folder: len(moeverify.results(folder)) for folder in ("runs/more/b", str(tmp_path / "runs" / "a"))
    }
    assert frame.started.is_monotonic_increasing


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["rusn"], "Did you mean 'runs'"),
        (["empty"], "No folder in it has a run.json"),
        (["runs/a/run.json"], "Give the folder that holds it"),
        (["runs"], "results.jsonl, line 1, is damaged"),
        ([["runs"]], "give each folder as an argument"),
        ([], "give each folder as an argument"),
    ],
)
def test_what_holds_no_whole_run_is_refused(paths, words):
    Path("empty").mkdir()
    results = shutil.copytree(STORED / "timed", Path("runs/a")) / "results.jsonl"
    results.write_text("damage\n" + results.read_text())
    with pytest.raises(ValueError, match=words):
        moeverify.results(*paths)


def test_a_function_that_no_file_holds_is_checked_and_its_failure_replays(capsys):
    factor = 2

    def doubles(grad, input, topk_ids, topk_weights, weight_shape):
        import plain

        return factor * plain.sound(grad, input, topk_ids, topk_weights, weight_shape)

    frame = moeverify.run(doubles, cases=["wgrad:T=33"])
    assert (list(frame.kernel), list(frame.status), list(frame.verdict)) == (["doubles"], ["mismatch"], ["FAILED"])
    assert "FAILED: 1 mismatch" in capsys.readouterr().out
    command = shlex.split(frame.repro[0])
    assert python("-m", "moeverify", *command[command.index("repro") :]).returncode == 1


def test_a_script_checks_its_own_kernel_and_is_told_to_guard_the_call():
    Path("script.py").write_text(SCRIPT.format(guard="__name__ == '__main__'"))
    assert python("script.py").stdout.endswith("['passed']\n")
    Path("script.py").write_text(SCRIPT.format(guard=True))
    assert "Put it under `if __name__ == '__main__':`" in python("script.py").stderr


def test_a_run_that_judged_nothing_warns_and_one_that_cannot_start_raises(subject):
    with pytest.warns(RuntimeWarning, match="INCOMPLETE"):
        moeverify.run(subject("plain:refuses"), cases=["wgrad:T=1"], out="out")
    with pytest.raises(ValueError, match="already holds a run"):
        moeverify.run(subject("plain:sound"), out="out")
    with pytest.raises(ValueError, match="Did you mean 'sound'"):
        moeverify.run(subject("plain:suond"))
    assert list(Path("reports/runs").iterdir()) == []


def test_kernels_are_set_side_by_side(subject, capsys):
    kernels = "moe_wgrad", subject("plain:sound"), subject("plain:ignores_gates")
    frame = moeverify.run(*kernels, cases=["wgrad:data=exact", "wgrad:data=normal"])
    digests = frame.pivot(index="data", columns="kernel", values="output_digest")
    # The built-in kernel rounds its gated operand, which changes nothing on exact data.
    assert (digests.moe_wgrad == digests.sound).to_dict() == {"exact": True, "normal": False}
    table = capsys.readouterr().out.partition("Kernels side by side")[2].splitlines()[2:5]
    assert sorted(row.split()[:6] for row in table) == [
        ["moe_wgrad", "ignores_gates", "2", "2", "0", "0"],
        ["moe_wgrad", "sound", "2", "1", "1", "0"],
        ["sound", "ignores_gates", "2", "2", "0", "0"],
    ]
