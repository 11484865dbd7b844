"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import io
import sys
import traceback

import typer

from moeverify.cli import (
    bench,
    bundle,
    calibrate,
    compare,
    compiling,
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
app.command()(run.run)
app.command()(repro.repro)
app.command()(shrink.shrink)
app.command()(bundle.bundle)
app.command()(save.save)
app.command()(report.report)
app.command("list")(listing.list_cases)
app.command()(fuzz.fuzz)
app.command()(selftest.selftest)
app.command()(calibrate.calibrate)
app.command("compile")(compiling.compile_kernels)
app.command()(merge.merge)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(doctor.doctor)
app.command()(compare.compare)
app.command()(nightly.nightly)
app.command()(configs.configs)


def main() -> None:
    """Status 1 means that a kernel failed, so nothing else may end with it, as an exception would."""
    incomplete = repro.NO_VERDICT if sys.argv[1:2] == ["repro"] else 2
    if isinstance(sys.stdout, io.TextIOWrapper):  # A runner's locale may be ASCII, and a kernel's message is not.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="moeverify")
    except SystemExit as end:
        sys.exit(incomplete if end.code in (2, 130) else end.code)
    except UsageError as error:
        print(f"moeverify: {printable(error)}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    sys.exit(incomplete)
