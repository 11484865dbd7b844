import json
from dataclasses import replace

import pytest

from moeverify.errors import UsageError
from moeverify.outcome import Status
from moeverify.records.folder import load_run
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Gpu, Machine
from moeverify.records.merging import merged
from moeverify.records.part import Label, Shard
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.timing import Timing
from moeverify.runner.recording import Recorder, merge_into

GFX942, GFX950 = (Label(name, name, "interpreted") for name in ("gfx942", "gfx950"))
COMPILED, DEVICE = Label("gfx950", "gfx950", "compiled"), Label("sm_90", "sm_90", "device")
KERNEL = KernelInfo("mine.py:wgrad", source_hash="a")


def run_of(tokens, label=GFX950, shard=None, status=Status.PASSED, kernel=KERNEL, whole="w", gpu=None, timing=None):
    cases = [f"wgrad:T={count}" for count in tokens]
    machine = Machine(str(label), 1, 1, [Gpu(gpu, label.arch, 1, 1, "0", "0")] if gpu else [], {})
    results = [Result(case, "wgrad", kernel.name, *label, status, timing=timing) for case in cases]
    run = Run("moeverify run", "2026-01-01", None, machine, {"wgrad": kernel}, cases, [], "2026-01-01", results)
    return replace(run, labels=[label], shard=shard and Shard(*shard, whole))


def headline(*runs):
    return merged(runs, "").headline


def test_shards_merged_give_the_same_results_as_one_run(moeverify, subject):
    def rows(out):
        return sorted(json.dumps({**row, "seconds": None, "branches": None}) for row in moeverify.results(out))

    def branches(out):
        """Each process lists a branch once, with the first case that comes to it."""
        return {json.dumps(branch) for row in moeverify.results(out) for branch in row.get("branches", ())}

    options = ["--kernel", subject("plain:raises"), "-n1", *(f"--case=wgrad:T={tokens}" for tokens in range(8))]
    whole = moeverify("run", *options, "--out", "whole")
    for shard in (1, 2):
        moeverify("run", *options, "--shard", f"{shard}/2", "--out", shard)
        assert 0 < len(rows(str(shard))) < 8
    both = moeverify("merge", 2, 1, "--out", "both")
    assert rows("both") == rows("whole")
    assert branches("both") == branches("whole") != set()
    assert both.returncode == whole.returncode == 1
    assert "FAILED: 7 passed, 1 error\n" in both.stdout
    assert "shard 2/2 is missing" in moeverify("merge", 1, "--out", "half").stdout
    assert "shard 2/2 is missing" in (moeverify.folder / "half" / "report.html").read_text()


def test_a_missing_shard_leaves_the_verdict_incomplete_until_it_is_merged_in():
    first, second, empty = (run_of(tokens, shard=(index, 3)) for index, tokens in enumerate(([1], [2], []), start=1))
    assert first.exit_status == 0
    assert headline(first) == "INCOMPLETE: 1 passed, shards 2/3 3/3 are missing on gfx950 (interpreted)"
    assert merged([first, second], "").exit_status == 2
    assert headline(merged([first, second], ""), empty) == "PASSED: 2 passed"


@pytest.mark.parametrize(
    "differently", [{"label": GFX942}, {"whole": "another suite"}, {"kernel": replace(KERNEL, source_hash="b")}]
)
def test_a_shard_of_another_run_fills_no_gap(differently):
    faults = merged([run_of([1], shard=(1, 2)), run_of([2], shard=(2, 2), **differently)], "").shard_faults
    assert sorted(fault.partition(" on ")[0] for fault in faults) == ["shard 1/2 is missing", "shard 2/2 is missing"]


def test_a_doubled_shard_counts_once_and_by_its_worse_result():
    first, second = run_of([1], shard=(1, 2)), run_of([2], shard=(2, 2))
    assert headline(first, first, second) == "INCOMPLETE: 2 passed, shard 1/2 is doubled on gfx950 (interpreted)"
    failed = run_of([1], shard=(1, 2), status=Status.MISMATCH)
    for runs in ([first, failed, second], [failed, first, second]):
        assert headline(*runs).startswith("FAILED: 1 passed, 1 mismatch, shard 1/2 is doubled")


def test_a_case_that_one_architecture_lacks_is_not_run():
    run = merged([run_of([1, 2]), replace(run_of([1, 2], GFX942), results=run_of([1], GFX942).results)], "")
    assert [(part.labels, cases) for part, cases in run.missing_by_part] == [([GFX942], ["wgrad:T=2"]), ([GFX950], [])]
    assert run.headline == "INCOMPLETE: 3 passed, 1 not run"


def test_a_build_is_not_a_pass():
    built = run_of([1], COMPILED)
    assert headline(built) == "BUILT: 1 built but not run"
    assert headline(built, run_of([1])) == "PASSED: 1 passed, 1 built but not run"
    assert headline(built, run_of([1], status=Status.UNSUPPORTED)).endswith(
        "nothing was judged on gfx950 (interpreted), most cases of wgrad were refused (1 of 1)"
    )
    assert headline(run_of([1], COMPILED, status=Status.UNSUPPORTED), run_of([1])) == "PASSED: 1 passed, 1 unsupported"


def test_two_kernels_of_one_name_go_by_their_specs():
    other = KernelInfo("new.py:wgrad", source_hash="b")
    run = merged([run_of([1]), run_of([1], kernel=other)], "")
    assert ({result.kernel for result in run.results}, run.exit_status) == ({KERNEL.spec, other.spec}, 0)


def test_timings_of_unlike_devices_are_not_put_under_one_name():
    runs = [run_of([1], DEVICE, gpu=name, timing=Timing(1, 1, "", None)) for name in ("H100", "H200")]
    with pytest.raises(UsageError, match="H100 with 1 CUs and H200"):
        merged(runs, "")


def test_a_merged_folder_keeps_each_parts_machine_and_overwrites_nothing(tmp_path):
    runs = {"built": run_of([1], COMPILED), "gpu": run_of([1], DEVICE, shard=(1, 1), gpu="H100")}
    for name, run in runs.items():
        Recorder(run, tmp_path / name).finish()
    folders = [tmp_path / name for name in runs]
    run = merge_into(tmp_path / "all", folders)
    assert load_run(tmp_path / "all") == run
    assert run.machine == runs["gpu"].machine
    assert run.parts_under(COMPILED)[0].machine == runs["built"].machine
    with pytest.raises(UsageError, match="already holds a run"):
        merge_into(folders[0], folders)
    with pytest.raises(UsageError, match="absent is not a run folder"):
        merge_into(tmp_path / "more", [*folders, tmp_path / "absent"])
    assert load_run(folders[0]) == runs["built"]
    assert not (tmp_path / "more").exists()


def test_a_folder_loads_with_fewer_keys_and_with_unknown_ones(tmp_path):
    Recorder(run := run_of([1]), tmp_path).finish()
    header, row = (json.loads((tmp_path / name).read_text()) for name in ("run.json", "results.jsonl"))
    header = {name: value for name, value in header.items() if name not in ("labels", "shard", "hosts", "parts")}
    del row["builds"]
    for stored in (header, header["hardware"], header["kernels"]["wgrad"], row):
        stored["from_a_later_version"] = 1
    (tmp_path / "run.json").write_text(json.dumps(header))
    (tmp_path / "results.jsonl").write_text(json.dumps(row) + "\n")
    assert load_run(tmp_path).all_parts == run.all_parts
    assert headline(load_run(tmp_path), run_of([1], GFX942)) == "PASSED: 2 passed"
