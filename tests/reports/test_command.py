import pytest

from moeverify.errors import UsageError
from moeverify.records.night import NIGHT_FILE, Night
from moeverify.reports.loading import load_report


def test_one_run_is_reported_in_its_folder_against_the_earlier_runs_beside_it(moeverify, make):
    for day, status in enumerate(("passed", "passed", "mismatch", "passed"), start=1):
        make.stored(make.run([make.result("", status)], day=day), f"runs/{day}")
    make.stored(make.run([make.result("T=1")], day=2), "runs/unrelated")
    done = moeverify("report", "runs/3", "--past", "runs")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Report: runs/3/report.html")
    assert "Against runs/2: REGRESSED: 1 compared, 1 newly failing" in done.stdout
    folder = moeverify.folder / "runs" / "3"
    files = {"run.json", "results.jsonl", "report.html", "report.md", "junit.xml", "results.csv"}
    assert {path.name for path in folder.iterdir()} == files
    past = (folder / "report.md").read_text().partition("### Past runs")[2]
    assert [name for name in ("runs/1", "runs/2", "runs/4", "runs/unrelated") if name in past] == ["runs/1", "runs/2"]


def test_several_runs_are_shown_as_one_and_replace_no_runs_reports(moeverify, make):
    make.stored(make.run([make.result("")]), "gpu")
    make.stored(make.run([make.result("", on="gfx942 interpreted")]), "cpu")
    assert moeverify("report", "gpu", "cpu").returncode == 0
    (text,) = (path.read_text() for path in moeverify.folder.glob("reports/runs/*/report.md"))
    assert "| wgrad | mine | interpreted: 1 passed | not checked | not checked | device: 1 passed |" in text
    refused = moeverify("report", "gpu", "cpu", "--out", "cpu")
    assert (refused.returncode, "cpu holds a run" in refused.stderr) == (2, True)
    assert not (moeverify.folder / "cpu" / "report.html").exists()


@pytest.mark.parametrize(
    ("run", "past", "cause"),
    [
        ("rum", [], "no run folder .*rum.*Did you mean .*run"),
        ("empty", [], "empty is not a run folder"),
        ("run/run.json", [], "run.json is not a run folder"),
        ("run", ["empty"], "empty is not a run folder"),
        ("run", ["run"], "no earlier run"),
        ("night", ["run"], "has its own baseline"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, run, past, cause):
    make.stored(make.run([make.result("")]))
    make.stored(make.run([make.result("")]), "night").write(NIGHT_FILE, Night("card", 0).to_text())
    (make.folder / "empty").mkdir()
    with pytest.raises(UsageError, match=cause):
        load_report([make.folder / run], [make.folder / name for name in past], "moeverify report")
