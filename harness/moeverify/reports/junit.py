"""junit.xml, with one test for each planned case."""

from xml.etree.ElementTree import Element, SubElement, tostring

from moeverify.outcome import Status
from moeverify.reports.text import printable
from moeverify.results.run import Run


def junit(run: Run) -> str:
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="moeverify",
        timestamp=run.started,
        tests=str(len(run.results) + len(run.missing)),
        failures=str(len(run.failures)),
        errors=str(len(run.invalid) + len(run.missing)),
        skipped=str(run.counts[Status.UNSUPPORTED]),
    )
    for result in run.results:
        group = printable(f"{result.arch}.{result.evidence}.{result.kernel}")
        test = SubElement(suite, "testcase", classname=group, name=result.case, time=str(result.seconds))
        if result.status is not Status.PASSED:
            tag = "failure" if result.status.is_failure else "error" if result.status is Status.INVALID else "skipped"
            detail = SubElement(test, tag, type=result.status, message=printable(result.message))
            detail.text = printable(result.repro or "")
    for case in run.missing:
        SubElement(SubElement(suite, "testcase", classname="not run", name=case), "error", message="not run")
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"
