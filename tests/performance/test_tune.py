"""The whole command, with real crashes and hangs."""

import csv
import json
import signal
import subprocess
from collections import Counter

import pytest

from moeverify_kernels.tuned import read_table


def candidates_in(folder):
    with (folder / "candidates.csv").open() as file:
        return list(csv.DictReader(file))


def test_only_a_sound_candidate_wins_none_is_missing_and_a_kill_loses_nothing(on_fake_device, subject):
    folder = on_fake_device.folder
    arguments = ["tune", f"--kernel={subject('timed:troubled')}", "--case=wgrad:T=20", "--out=out", "--timeout=3"]
    arguments += ["--seconds=0.03", "-n", "1"]
    with subprocess.Popen([*on_fake_device.program, *arguments], cwd=folder) as killed:
        (folder / "kill-me").write_text(str(killed.pid))
    assert killed.returncode == -signal.SIGKILL
    assert not (folder / "out" / "tuned.csv").exists()

    done = on_fake_device(*arguments, "--resume")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("Failed shapes (0): none\n")
    [entry] = read_table(folder / "out" / "tuned.csv")
    assert (entry.owner, entry.key["token"], entry.config) == (
        ("timed.py:troubled", "gfx950", 256),
        "32",
        '{"us": 150}',
    )

    rows = candidates_in(folder / "out")
    faulty = {json.loads(row["config"])["fault"]: row for row in rows[:7]}
    assert {fault: row["status"] for fault, row in faulty.items()} == {
        "segfault": "crashed",
        "hang": "timeout",
        "no module": "error",
        "no memory": "invalid",
        "refusal": "unsupported",
        "wrong": "mismatch",
        "wrong at a boundary": "mismatch",
    }
    assert {(row["us"], row["error_ratio"], bool(row["cause"])) for row in faulty.values()} == {("inf", "1.0", True)}
    assert "SIGSEGV" in faulty["segfault"]["cause"]
    assert "T=65" in faulty["wrong at a boundary"]["repro"]
    assert [(row["role"], float(row["us"]), row["error_ratio"]) for row in rows[7:]] == [
        (role, pytest.approx(time, rel=0.01), "0.0")
        for role, time in (("", 500), ("winner", 200), ("", 300), ("default", 400))
    ]
    calls = Counter((folder / "calls.txt").read_text().splitlines())
    assert [calls[fault] for fault in ("segfault", "hang", "no module", "wrong")] == [1] * 4


def test_it_ends_with_the_failed_shapes_when_every_candidate_fails(on_fake_device, subject):
    kernel = f"--kernel={subject('timed:hopeless')}"
    done = on_fake_device("tune", kernel, "--case=wgrad:T=8", "--case=wgrad:T=16", "--out=out", "-n", "2")
    assert done.returncode == 1, done.stdout + done.stderr
    failed = done.stdout.partition("Failed shapes (2)")[2]
    assert [failed.count(text) for text in ("\nwgrad:T=", "SIGSEGV", "mismatch: ")] == [2, 2, 2]
    assert [row["status"] for row in candidates_in(on_fake_device.folder / "out")] == [
        "mismatch",
        "crashed",
        "passed",
    ] * 2
    assert not (on_fake_device.folder / "out" / "tuned.csv").exists()


@pytest.mark.gpu
def test_on_a_gpu_the_config_that_does_less_wins(moeverify, subject, machine):
    done = moeverify(
        "tune", f"--kernel={subject('repeating:wgrad')}", "--case=wgrad:T=512,N=512,K=512", "--out=out", "-n", "1"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    [entry] = read_table(moeverify.folder / "out" / "tuned.csv")
    assert (entry.owner[1:], entry.config) == ((machine.gpus[0].arch, machine.gpus[0].compute_units), "1")
