"""junit.xml, with one test for each planned case, and one for whatever else decides the verdict."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from moeverify.outcome import Status
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.reports.report import Report, report_of
from moeverify.reports.text import printable

_TAGS = {Status.PASSED: "", Status.UNSUPPORTED: "skipped", Status.INVALID: "error"}


class _TestCase(NamedTuple):
    group: str
    name: str
    # Empty if it passed.
    tag: str
    kind: str
    message: str
    command: str = ""
    seconds: float = 0.0
    traceback: str = ""


def junit(subject: Run | Report) -> str:
    report = report_of(subject)
    tests = [*(_of_result(report, result) for result in report.run.results), *_others(report)]
    tags = Counter(test.tag for test in tests)
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="moeverify",
        timestamp=printable(report.run.started),
        tests=str(len(tests)),
        failures=str(tags["failure"]),
        errors=str(tags["error"]),
        skipped=str(tags["skipped"]),
    )
    for test in tests:
        names = {"classname": printable(test.group), "name": printable(test.name)}
        element = SubElement(suite, "testcase", names, time=str(test.seconds))
        if test.tag:
            detail = SubElement(element, test.tag, type=test.kind, message=printable(test.message))
            # The message comes twice, because GitLab shows only the body.
            detail.text = printable("\n\n".join(filter(None, (test.message, test.traceback, test.command))))
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _of_result(report: Report, result: Result) -> _TestCase:
    tag, message = _TAGS.get(result.status, "failure"), result.message
    if (excuse := report.excuse(result)) is not None:
        tag, message = "skipped", f"known to fail: {excuse}\n{message}"
    formats = f".{result.formats} formats" if result.formats != result.arch else ""
    group = f"{result.arch}{formats}.{result.evidence}.{result.kernel}"
    return _TestCase(
        group, result.case, tag, result.status, message, result.repro or "", result.seconds, result.traceback
    )


def _others(report: Report) -> Iterator[_TestCase]:
    missing = report.run.missing
    yield from (_TestCase("not run", case, "error", "not run", "not run") for case in missing)
    if report.night and report.comparison and not report.night.is_accepted:
        for time in report.comparison.slower:
            message = f"{time.before:.1f} us in {report.baseline}, and now {time.after:.1f} us"
            yield _TestCase(f"{time.arch}.speed.{time.kernel}", time.case, "failure", "slower", message)
        for lost in report.comparison.now_unsupported:
            message = f"it passed in {report.baseline}"
            yield _TestCase(f"{lost.arch}.support.{lost.kernel}", lost.case, "failure", "now unsupported", message)
    if report.verdict.gaps and not (missing or report.run.invalid):
        yield _TestCase("verdict", "is complete", "error", "incomplete", ", ".join(report.verdict.gaps))
