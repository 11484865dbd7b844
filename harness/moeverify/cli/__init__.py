"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import sys
import traceback
from contextlib import AbstractContextManager, nullcontext

import typer

from moeverify.cli import (
    bench,
    bundle,
    calibrate,
    compare,
    configs,
    doctor,
    fuzz,
    listing,
    merge,
    nightly,
    report,
    repro,
    run,
    save,
    selftest,
    shrink,
    tune,
)
from moeverify.cli.compile import compile_kernels
from moeverify.cli.options import RepeatAwareCommand
from moeverify.cli.output import StandardOutput
from moeverify.errors import UsageError
from moeverify.reports.text import printable

app = typer.Typer(
    help="Check Mixture-of-Experts GPU kernels against pure-PyTorch references.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command, summary in (
    ("run", run.run, "Check kernels on a suite, cases or a table of shapes."),
    ("list", listing.list_cases, "Print the ids of the cases that `run` would check."),
    ("fuzz", fuzz.fuzz, "Check freshly drawn cases."),
    ("repro", repro.repro, "Replay one case, and explain its failure."),
    ("shrink", shrink.shrink, "Reduce a failing case to the smallest that fails in the same way."),
    ("save", save.save, "Add a case to the regression file."),
    ("bundle", bundle.bundle, "Pack one case for a bug report."),
    ("bench", bench.bench, "Time kernels beside each other and PyTorch."),
    ("tune", tune.tune, "Find each shape's fastest config among those that pass."),
    ("compile", compile_kernels, "Build kernels for any architecture, with no GPU."),
    ("configs", configs.configs, "Check aiter's tables of kernels."),
    ("nightly", nightly.nightly, "Run the nightly checks, and compare them with the last good night."),
    ("merge", merge.merge, "Combine shards and architectures in one run."),
    ("compare", compare.compare, "List what changed between two runs."),
    ("report", report.report, "Write the reports of stored runs."),
    ("doctor", doctor.doctor, "Say what this machine would run on, and check it."),
    ("calibrate", calibrate.calibrate, "Measure how this GPU's matrix cores accumulate."),
    ("selftest", selftest.selftest, "Check the harness on faulty and correct kernels."),
):
    app.command(name, cls=RepeatAwareCommand, short_help=summary)(command)


def main() -> None:
    """Status 1 means that a kernel failed, so nothing else may end with it, as an exception would."""
    incomplete = repro.NO_VERDICT if sys.argv[1:2] == ["repro"] else 2
    output, status = StandardOutput.install(), incomplete
    try:
        with _imports_for(sys.argv[1:]):
            app(prog_name="moeverify")
    except SystemExit as end:
        status = incomplete if end.code in (2, 130) else int(end.code or 0)
    except UsageError as error:
        print(f"moeverify: {printable(error)}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    if failure := output.finish():
        print(f"moeverify: cannot write to standard output: {failure.strerror}", file=sys.stderr)
    sys.exit(status or (incomplete if failure else 0))


def _imports_for(arguments: list[str]) -> AbstractContextManager[None]:
    """A command with several children starts importing torch for them at once."""
    commands = ("run", "fuzz", "shrink", "bench", "tune", "compile", "nightly", "selftest")
    if not arguments or arguments[0] not in commands or {"-h", "--help"} & set(arguments):
        return nullcontext()
    from moeverify.child.importer import sharing_imports

    return sharing_imports()
