import csv
import gc
import io
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from moeverify.compare.changes import compared
from moeverify.ops import op_names
from moeverify.records.merging import merged
from moeverify.records.night import NIGHT_FILE, Fault, KnownFailure, Night
from moeverify.records.part import Shard
from moeverify.reports.csv_files import builds_csv, results_csv
from moeverify.reports.files import write_reports
from moeverify.reports.frames import stored_results
from moeverify.reports.html import _default_fields
from moeverify.reports.junit import junit
from moeverify.reports.loading import with_past
from moeverify.reports.markdown import markdown
from moeverify.reports.report import Report
from moeverify.reports.sections import sections
from moeverify.reports.side_by_side import side_by_side
from moeverify.reports.speed import speed_figures, timings
from moeverify.reports.text import printable
from moeverify.suites import suite_cases


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_coverage_counts_verdicts_and_says_why_a_value_has_none(make):
    results = [
        make.result("top_k=1,dtype=fp16"),
        make.result("top_k=1,sentinel=max", "mismatch"),
        make.result("top_k=3", "unsupported", message="too odd"),
    ]
    (section,) = sections(Report(make.run(results, missing=["top_k=4"])))
    values = {
        (name, v.text): (v.passed, v.failed, v.gap)
        for name, found in section.coverages[0].fields.items()
        for v in found
    }
    assert values["top_k", "1"] == (1, 1, "")
    assert values["dtype", "fp16"] == (1, 0, "")
    assert values["sentinel", "max"] == (0, 1, "")
    assert values["top_k", "3"] == (0, 0, "its cases got no verdict")
    assert values["routing", "hot"] == (0, 0, "no case of this run has it")
    assert values["grad_per_route", "1"] == (0, 0, "the kernel has no such parameter")
    assert values["extra", "large_ids"] == (0, 0, "the kernel has not opted in")
    assert section.untested.rows[:2] == [
        ("mine", "1 case", "not run: the run ended early"),
        ("mine", "1 case", "unsupported: too odd"),
    ]


def test_the_cases_of_absent_shards_are_untested(make):
    first, third = (replace(make.run([make.result(f"T={n}")]), shard=Shard(n, 3, "whole")) for n in (1, 3))
    alone, both = (sections(Report(run))[0].untested.rows[0][2] for run in (first, merged([first, third], "")))
    assert (alone, both) == ("this run is shard 1/3", "shard 2/3 is missing on sm_90 (device)")


def test_a_sentinel_that_the_kernel_never_sees_is_not_covered(make):
    (section,) = sections(Report(make.run([make.result("sentinel=max")], parameters=["topk_ids"])))
    assert {value.gap for value in section.coverages[0].fields["sentinel"]} == {"the kernel takes no sorted routes"}


def test_an_order_that_the_packed_form_never_has_is_not_covered(make):
    (section,) = sections(Report(make.run([make.result("order=shuffled")], parameters=["sorted_ids"])))
    assert "does not vary it" in section.coverages[0].fields["order"][-1].gap


def test_builds_show_their_resources_and_claim_no_coverage(make):
    compiled = sections(Report(make.everything()))[-1]
    worst, launches = (table for table in compiled.resources if table.rows)
    assert worst.rows == [("mine", "_first", "spills", "512", "7", "28", "32768", "50%", "1", "v_mfma")]
    assert [(row[2], row[launches.columns.index("cases")]) for row in launches.rows] == [("spills", "2"), ("-", "2")]
    assert (compiled.tally, compiled.coverages, compiled.accuracy.rows) == ({"built": 2}, [], [])


@pytest.mark.parametrize(("time", "is_doubted"), [(20, False), (4, True)])
def test_a_time_under_the_roofline_casts_doubt_on_the_ceilings(make, time, is_doubted):
    assert ("another program used the GPU" in timings([make.result("T=8", time=time)]).explanation) == is_doubted


def test_the_speed_charts_hold_the_kernel_its_baseline_and_the_ceilings(make):
    report = Report(make.run([make.result(fields, time=20) for fields in ("T=8,N=8", "T=100", "T=10")]))
    roofline, against_tokens = speed_figures(report, next(iter(report.by_label)))
    points = {series.name: [point[:2] for point in series.points] for series in roofline.views[""].series}
    flops = 2 * 200 * 64 * 64
    assert points["mine"][1] == pytest.approx((flops / 1e4, flops / 20e6))
    assert points["PyTorch"][1] == pytest.approx((flops / 1e4, flops / 500e6))
    assert (points["bf16 ceiling"][1], points["FP8 ceiling"][1]) == ((200, 600), (400, 1200))
    longest, _ = against_tokens.views.values()
    assert [[point[:2] for point in series.points] for series in longest.series] == [
        [(10, time), (100, time)] for time in (20, 500, 5)
    ]


@pytest.mark.parametrize(("tokens", "curves"), [(100, 1), (10, 2)])
def test_the_sort_block_splits_a_curve_only_where_it_was_compared(make, tokens, curves):
    report = Report(make.run([make.result(fields, time=20) for fields in ("T=10", f"T={tokens},block_size_m=128")]))
    assert len(speed_figures(report, next(iter(report.by_label)))[1].views) == curves


def test_a_trend_keeps_to_like_hardware_and_to_the_cases_timed_every_time(make):
    past = {
        "second": make.run([make.result("T=1", time=20), make.result("T=2", "mismatch")], day=2),
        "other card": make.run([make.result("T=1", time=999)], day=3, gpu="another"),
        "first": make.run([make.result("T=1", time=10), make.result("T=2", time=1000)], day=1),
    }
    report = with_past(make.run([make.result("T=1", time=30), make.result("T=2", time=1000)], day=4), past)
    (history,) = report.history.values()
    assert [(point.name, point.failed, point.microseconds.get("mine")) for point in history] == [
        ("first", 0, pytest.approx(10)),
        ("second", 1, pytest.approx(20)),
        ("other card", 0, None),
        ("this run", 0, pytest.approx(30)),
    ]
    assert (report.baseline, report.comparison.timings) == ("other card", [])


def test_a_night_leads_with_its_shrunk_fault_and_excuses_what_the_ledger_covers(make):
    old = [make.explained(make.result(f"T={tokens}", "mismatch"), "old cause") for tokens in (1, 2, 3)]
    new, shrunk = (make.explained(make.result(fields, "mismatch"), "new cause") for fields in ("T=99", "T=65,E=1"))
    base = make.run([*old, make.result("T=99"), make.result("T=5", time=100)])
    run = make.run([*old, new, make.result("T=5", time=150)])
    known = KnownFailure("mine", "mismatch", "a reason", [[r.case, r.kernel, r.arch, r.evidence] for r in old], 0)
    fault = Fault("new cause", [new.case], shrunk, is_shrunk=True, conditions=["T > 64"])
    night = Night(
        "card", 7, [], "last night", compared(base, run), [fault], [known, replace(known, failed=[], passed=2)]
    )
    folder = make.stored(run)
    folder.write(NIGHT_FILE, night.to_text())
    page = write_reports(folder, run).read_text().partition("<main>")[2]
    text = (folder.path / "report.md").read_text().replace("\\", "")
    for form in (page, text):
        assert form.index("1 failed, 1 slower") < form.index("T > 64" if form is text else "T &gt; 64")
        assert form.index(shrunk.case) < form.index("3 known to fail", form.index("gfx942")) < form.index("old cause")
        assert "In the ledger but passing" in form
    suite = ElementTree.parse(folder.path / "junit.xml")
    assert [failure.get("type") for failure in suite.iter("failure")] == ["mismatch", "slower"]
    assert [skip.get("message").splitlines()[0] for skip in suite.iter("skipped")] == ["known to fail: a reason"] * 3
    assert [row["known_failure"] for row in rows_of((folder.path / "results.csv").read_text())][2:4] == ["a reason", ""]


def test_junit_is_not_green_when_nothing_was_judged(make):
    suite = ElementTree.fromstring(junit(make.run([make.result("", "unsupported")]))).find("testsuite")
    assert (suite.get("errors"), suite.find(".//error").get("message")) == ("1", "nothing was judged")


def test_csv_has_a_column_for_each_field_and_no_formula(make):
    report = Report(make.everything())
    results, builds = rows_of(results_csv(report)), rows_of(builds_csv(report))
    assert (len(results), len(builds)) == (47, 4)
    wanted = {"T": "3", "dtype": "bf16", "evidence": "device", "bound_share": "0.03", "microseconds": "13"}
    assert wanted.items() <= results[2].items()
    error = next(row for row in results if row["status"] == "error")
    assert {error["kernel"], error["message"], error["repro"], builds[1]["config"]} == {f"'{printable(make.hostile)}"}


def test_an_output_of_nans_is_not_shown_as_having_no_error(make):
    result = make.explained(make.result("", "mismatch", share=0), "reads poison", cells=["nn"])
    assert rows_of(results_csv(Report(make.run([result]))))[0]["bound_share"] == "inf"


def test_markdown_keeps_hostile_text_as_text_in_every_section(make):
    run = make.everything()
    tokens = MarkdownIt().enable("table").parse(markdown(with_past(run, {make.hostile: run})))
    kinds = {child.type for token in tokens for child in [token, *(token.children or ())]}
    assert not kinds & {"html_block", "html_inline", "link_open", "image", "code_inline"}
    assert [token.tag for token in tokens if token.type == "heading_open"].count("h1") == 1


def test_markdown_fits_a_ci_summary_and_keeps_its_beginning(make):
    results = [
        make.result(f"T={n}", status, on=f"gfx{900 + n % 9} device", kernel=f"k{n}", message="\N{SNOWMAN}" * 9000)
        for n in range(400)
        for status in ("error", "unsupported")
    ]
    text = markdown(make.run(results))
    assert 500_000 < len(text.encode()) < 1 << 20
    assert text.startswith("# moeverify: FAILED: 400 error, 400 unsupported")
    assert text.endswith("report.html has the rest.\n")
    assert text.count("```") % 2 == 0


def test_a_plain_runs_reports_import_nothing_heavy(make):
    script = """
import pathlib, sys
from moeverify.reports.files import write_reports
from moeverify.records.folder import RunFolder, load_run
write_reports(RunFolder(pathlib.Path(sys.argv[1])), load_run(pathlib.Path(sys.argv[1])))
print(sorted({"torch", "triton", "scipy"} & set(sys.modules)))
"""
    roots = (str(Path(__file__).parents[2] / root) for root in ("harness", "kernels", "references"))
    command = [sys.executable, "-c", script, make.stored(make.everything()).path]
    assert subprocess.check_output(command, env={"PYTHONPATH": ":".join(roots)}, text=True) == "[]\n"


def test_reports_written_again_and_again_keep_no_memory(make):
    """A long run writes them every minute."""
    run = make.run([make.result(f"T={tokens}", "mismatch" if tokens % 9 else "passed") for tokens in range(1, 100)])
    folder = make.stored(run)
    size = write_reports(folder, run).stat().st_size
    kept = []
    tracemalloc.start()
    try:
        for _ in range(5):
            write_reports(folder, run)
            gc.collect()
            kept.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert kept[-1] - kept[1] < size  # The first ones fill Python's caches.


@pytest.mark.parametrize("op", op_names())
def test_a_field_that_an_id_leaves_out_has_the_default_that_the_page_is_told(make, op):
    run = replace(make.run([make.result("T=1")]), kernels={op: None})
    defaults = _default_fields(Report(run))[op]
    for case in suite_cases("standard", op):
        fields = defaults | dict(entry.split("=") for entry in case.id.partition(":")[2].split(","))
        spelt = {name: domain.format(getattr(case, name)) for name, domain in case.domains().items()}
        assert all(fields[name] == spelt[name] for name in spelt if name not in case.lacks)


def test_bits_are_not_compared_without_an_output_or_against_another_answer(make):
    def result(tokens, kernel, output, reference="r"):
        return make.result(f"T={tokens}", kernel=kernel, output_digest=output, reference_digest=reference)

    first = [result(tokens, "a", "x" if tokens != 5 else None) for tokens in range(1, 7)]
    second = [result(1, "b", "x"), result(2, "b", "y"), result(3, "b", "x", "s"), result(4, "b", None)]
    run = make.run([*first, *second, result(5, "b", None)])
    summary, _ = side_by_side(run, run.results)
    assert summary.rows[0][:6] == ("a", "b", "5", "1", "1", "3")


def test_a_dataframe_keeps_users_text_in_a_form_that_arrow_takes(make):
    make.stored(make.everything())
    kernels = set(stored_results([make.folder]).kernel)
    assert kernels == {"mine", make.hostile.replace("\ud800", "\\ud800")}
