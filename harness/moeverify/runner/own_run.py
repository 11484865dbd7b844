"""The run folder that `--moe-out` gives the tests from `moeverify.as_test`.

xdist's controller never collects those tests. So each worker sends what it planned with its first report, and each
result with the report of its test.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from moeverify.errors import UsageError
from moeverify.records.folder import HEADER
from moeverify.records.merging import merged
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.stored import restored
from moeverify.reports.terminal import closing_lines
from moeverify.runner.recording import Recorder, command_line

# The attribute of a test's report that holds, as JSON, any of "runs", "shortfalls" and "result".
NEWS = "moeverify_news"


class OwnRun:
    def __init__(self, out: Path) -> None:
        if (out / HEADER).exists():
            raise pytest.UsageError(f"moeverify: {out} already holds a run; give another --moe-out")
        self._out = out
        # One for each call of `as_test`.
        self._runs: list[Run] = []
        self._shortfalls: list[str] = []
        self._recorder: Recorder | None = None
        self._lines = [f"No test from moeverify.as_test was run, so {out} was not written."]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._shortfalls.append(f"pytest could not collect {report.nodeid}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        news: dict[str, Any] = json.loads(getattr(report, NEWS, "{}"))
        self._shortfalls += news.get("shortfalls", ())
        try:
            if news.get("runs") and not self._recorder:
                self._runs = [restored(Run, run) for run in news["runs"]]
                self._recorder = Recorder(replace(self._whole(), finished=None), self._out)
            if "result" in news and self._recorder:
                number, result = news["result"][0], restored(Result, news["result"][1])
                self._runs[number].results.append(result)
                self._recorder.add(result)
        except UsageError as error:
            pytest.exit(f"moeverify: {error}", pytest.ExitCode.USAGE_ERROR)

    def pytest_sessionfinish(self) -> None:
        if self._recorder:
            self._recorder.run = self._whole()
            page = self._recorder.finish()
            self._lines = [closing_lines(self._recorder.run)[-1], f"Report: {page}"]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("moeverify")
        terminalreporter.line("\n".join(self._lines))

    def _whole(self) -> Run:
        return replace(merged(self._runs, command_line()), shortfalls=list(dict.fromkeys(self._shortfalls)))
