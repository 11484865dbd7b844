"""The pytest plugin. Unless a run includes moeverify's suites or a test from `as_test`, it only adds its options."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from moeverify.api import REMARK_PROPERTY, SUBJECT_ATTRIBUTE

_SUITES = "moeverify_suites"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("moeverify", "moeverify (each works like the same option of `moeverify run`)").addoption
    add("--moe-op", action="append", default=[], metavar="OP", help="only this op")
    add(
        "--moe-kernel",
        action="append",
        default=[],
        metavar="SPEC",
        help="a kernel to check; by default the built-in ones",
    )
    add(
        "--moe-suite",
        action="append",
        default=[],
        metavar="SUITE",
        help="smoke, standard (the default), models or nightly",
    )
    add("--moe-case", action="append", default=[], metavar="ID", help="a case to check")
    add(
        "--moe-shapes",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="an aiter CSV table whose shapes to check",
    )
    add("--moe-arch", action="append", default=[], metavar="ARCH", help="the architecture whose number formats to use")
    add("--moe-timeout", type=float, metavar="SECONDS", help="the deadline for each call of the kernel")
    add("--moe-shard", action="append", default=[], metavar="I/N", help="only the I-th of N parts")
    add("--moe-out", type=Path, metavar="DIR", help="where to write the results and the report")
    add("--moe-calibration", metavar="FILE", help="an accumulation model from `moeverify calibrate`")
    add("--moe-regressions", action="append", default=[], type=Path, metavar="FILE", help="the regression file")
    add("--moe-emulated", action="store_true", help="label the GPU as an emulator")
    add("--moe-simulate", action="store_true", help="execute the code compiled for --moe-arch on the CPU")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if not _includes_suites(config) or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    count: int = _implementation().auto_workers(config)
    return count


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        if "moeverify_plan" in config.workerinput:
            _implementation().join_as_worker(config, config.workerinput["moeverify_plan"])
    elif _includes_suites(config) and not _has_controller(config):
        _implementation().take_control(config)
    elif not (_has_controller(config) or config.option.help):
        typed = {str(word).partition("=")[0] for word in config.invocation_params.args}
        if "--moe-kernel" in typed:
            raise pytest.UsageError(f"moeverify: no test here would check --moe-kernel; add `--pyargs {_SUITES}`")
        if config.option.moe_out and not config.option.collectonly:
            out = config.invocation_params.dir / config.option.moe_out
            config.pluginmanager.register(import_module("moeverify.runner.own_run").OwnRun(out))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if subject := getattr(metafunc.function, SUBJECT_ATTRIBUTE, None):
        import_module("moeverify.runner.own_tests").parametrize(metafunc, subject)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    """Told from the reports, because xdist's controller never sees the tests."""
    outcomes = ("passed", "failed", "skipped")
    reports = (report for outcome in outcomes for report in terminalreporter.stats.get(outcome, ()))
    properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    if remarks := sorted({str(pair[1]) for pair in properties if pair[0] == REMARK_PROPERTY}):
        terminalreporter.section("moeverify.as_test")
        terminalreporter.line("\n".join(remarks))


def _implementation() -> ModuleType:
    return import_module("moeverify.runner.under_pytest")


def _has_controller(config: pytest.Config) -> bool:
    """The command line brings its own."""
    return any(hasattr(plugin, "controls_moeverify") for plugin in config.pluginmanager.get_plugins())


def _includes_suites(config: pytest.Config) -> bool:
    """Told from the arguments, because the plan and the number of workers are needed before collection."""
    spec = find_spec(_SUITES)
    if spec is None or spec.origin is None or config.option.help or config.option.version:
        return False
    suites = Path(spec.origin).resolve().parent
    for argument in (str(argument).partition("::")[0] for argument in config.args):
        path = (config.invocation_params.dir / argument).resolve()
        if argument.partition(".")[0] == _SUITES or path.is_relative_to(suites) or _reaches(config, path, suites):
            return True
    return False


def _reaches(config: pytest.Config, start: Path, suites: Path) -> bool:
    """Whether pytest would walk down to them. A project may hold an environment, or a clone that it ignores."""
    if start not in suites.parents:
        return False
    ignored = [(config.invocation_params.dir / path).resolve() for path in config.getoption("ignore") or ()]
    patterns = [*config.getini("norecursedirs"), "site-packages", "dist-packages"]
    return not any(
        folder in ignored or (folder / "pyvenv.cfg").exists() or any(map(folder.match, filter(None, patterns)))
        for folder in (suites, *suites.parents[: suites.parents.index(start)])
    )
