"""What a release stored opens whole in every later one, and what a later one stored is refused."""

import json
import re
from dataclasses import asdict

import pytest

from moeverify.errors import UsageError
from moeverify.nightly.ledger import read_ledger
from moeverify.project.regressions import read_regressions
from moeverify.records.bundle import Bundle
from moeverify.records.calibration import load_calibration
from moeverify.records.folder import load_run
from moeverify.records.night import load_night
from moeverify_kernels.tuned import TableError, read_table

RUNS = ("night", "compiled", "timed")
READERS = {
    "timed/run.json": lambda path: load_run(path.parent),
    "night/night.json": lambda path: load_night(path.parent),
    "bundle/bundle.json": lambda path: Bundle.open(path).manifest,
    "calibration.json": load_calibration,
    "moeverify-regressions.txt": read_regressions,
    "moeverify-known-failures.toml": read_ledger,
    "tuned.csv": read_table,
}


def lost(stored, read, place=""):
    """The places of the stored values that did not come through."""
    if isinstance(stored, dict):
        return [one for key in stored for one in lost(stored[key], read.get(key, "absent"), f"{place}.{key}")]
    if isinstance(stored, list):
        return [one for pair in zip(stored, read, strict=True) for one in lost(*pair, f"{place}[]")]
    return [] if stored == read else [place]


def as_json(path):
    return {key: value for key, value in json.loads(path.read_text()).items() if key != "format_version"}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole(stored, name):
    run, header = load_run(stored / name), as_json(stored / name / "run.json")
    header["machine"] = {**header.pop("hardware"), "versions": header.pop("versions")}
    assert lost(header, asdict(run)) == []
    lines = list(map(json.loads, (stored / name / "results.jsonl").read_text().splitlines()))
    assert lost(lines, [result.to_json() for result in run.results]) == []


@pytest.mark.parametrize("name", ["night/night.json", "bundle/bundle.json", "calibration.json"])
def test_a_json_file_opens_whole(stored, name):
    assert lost(as_json(stored / name), asdict(READERS[name](stored / name))) == []


def test_the_commands_take_them(stored, moeverify):
    night = moeverify("report", stored / "night")
    assert (night.returncode, night.stdout.splitlines()[-2]) == (1, "FAILED: 1 failed, 2 passed, 1 known to fail")
    merged = moeverify("merge", *(stored / name for name in RUNS), "--out=all")
    assert "FAILED: 3 passed, 1 mismatch, 1 error, " in merged.stdout
    assert "1 compared, 1 same" in moeverify("compare", stored / "timed", stored / "timed").stdout


def test_any_text_can_be_printed_in_an_ascii_locale(stored, moeverify):
    results = stored / "night" / "results.jsonl"
    results.write_text(results.read_text().replace("AssertionError", "Zo\\u00eb"))
    merged = moeverify("merge", stored / "night", "--out=all", PYTHONIOENCODING="ascii")
    assert (merged.returncode, "Zo\\xeb" in merged.stdout) == (1, True)


def test_a_bundle_draws_the_inputs_that_it_hashed_and_a_capture_is_judged(stored, moeverify, subject):
    replayed = moeverify("repro", stored / "bundle", "--kernel", subject("plain:sound"))
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    judged = moeverify("repro", stored / "capture")
    assert (judged.returncode, "constant factor" in judged.stdout) == (1, True)


def test_the_text_files_mean_what_they_did(stored):
    saved = read_regressions(stored / "moeverify-regressions.txt").cases
    assert [case.id for case in saved] == (stored / "moeverify-regressions.txt").read_text().splitlines()[1:]
    (known,) = read_ledger(stored / "moeverify-known-failures.toml")
    assert [result.case for result in load_run(stored / "night").failures if known.covers(result)] == [saved[1].id]
    (entry,) = read_table(stored / "tuned.csv")
    assert (entry.owner, entry.key["token"], entry.key["block_m"]) == (("moe_stage1", "sm_90", 132), "256", "32")
    assert json.loads(entry.config) == {"block_k": 128, "block_n": 128, "num_stages": 3, "num_warps": 4}


@pytest.mark.parametrize("name", READERS)
def test_a_newer_format_is_refused(stored, name):
    path = stored / name
    path.write_text(re.sub(r'("format_version": |format =? ?|\n(?=1,))1', r"\g<1>99", path.read_text(), count=1))
    with pytest.raises((UsageError, TableError), match="format version 99; this moeverify reads up to"):
        READERS[name](path)


def test_keys_that_a_later_release_adds_are_passed_over(stored):
    before = load_run(stored / "night"), load_night(stored / "night")
    for path in (stored / "night").iterdir():
        path.write_text(re.sub(r'"(case|name|command)":', r'"later": [1], "\1":', path.read_text()))
    assert (load_run(stored / "night"), load_night(stored / "night")) == before


def test_links_in_a_folder_that_someone_sent_lead_no_write_outside(stored, moeverify):
    precious = stored / "precious"
    precious.write_text("mine")
    for name in (".lock", ".draft", "report.html", "report.md", "junit.xml", "results.csv"):
        (stored / "timed" / name).symlink_to(precious)
    assert moeverify("report", stored / "timed").returncode == 0
    assert precious.read_text() == "mine"
    assert "moe_wgrad" in (stored / "timed" / "report.html").read_text()


def test_code_that_a_stored_thing_names_is_not_run(stored, moeverify):
    for folder in (stored / "night", stored / "bundle", moeverify.folder):
        (folder / "mine.py").write_text(f"open({str(stored / 'ran')!r}, 'w')")
    (stored / "bundle" / "reproduce.py").write_text("import mine")
    before = set(stored.parent.rglob("*"))
    assert moeverify("report", stored / "night").returncode == 1
    assert moeverify("compare", stored / "night", stored / "night").returncode == 0
    refused = moeverify("repro", stored / "bundle")
    assert (refused.returncode, "name the kernel with --kernel" in refused.stderr) == (125, True)
    assert {path.parent for path in set(stored.parent.rglob("*")) - before} == {stored / "night"}


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_results_with_other_line_ends_are_all_read(stored, end):
    whole, path = load_run(stored / "night"), stored / "night" / "results.jsonl"
    path.write_text(path.read_text(), newline=end)
    assert len(load_run(stored / "night").results) == len(whole.results) > 1
