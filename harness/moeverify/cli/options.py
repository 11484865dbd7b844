"""Options that several commands share, and the rule that no option drops a repeated value in silence."""

import sys
from copy import copy
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from moeverify.errors import UsageError
from moeverify.ops import op_names

Ops = Annotated[list[str] | None, Option("--op", metavar="OP", help=f"{', '.join(op_names())}. May be repeated.")]
Kernel = Annotated[
    str | None,
    Option("--kernel", metavar="SPEC", help="A built-in name, package.module:name or path/to/file.py:name."),
]
Kernels = Annotated[
    list[str] | None,
    Option("--kernel", metavar="SPEC", help="A built-in name, package.module:name or file.py:name. May be repeated."),
]
Suites = Annotated[
    list[str] | None,
    Option("--suite", metavar="SUITE", help="smoke, standard (the default), models or nightly. May be repeated."),
]
Cases = Annotated[list[str] | None, Option("--case", metavar="ID", help="A case id. May be repeated.")]
Shapes = Annotated[
    list[Path] | None,
    Option(
        "--shapes",
        metavar="FILE",
        help="Check the shapes in a tuned table: aiter's CSV, or vLLM's or SGLang's JSON. May be repeated.",
    ),
]
Shard = Annotated[str | None, Option("--shard", metavar="I/N", help="Only the I-th of N parts, counting from 1.")]
Arch = Annotated[
    str | None,
    Option(
        "--arch",
        metavar="ARCH",
        help="The architecture to interpret or simulate, such as gfx942. On a GPU it only selects the number formats.",
    ),
]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", help="The time limit for each call of the kernel. The default is 120."),
]
Workers = Annotated[
    str,
    Option(
        "-n",
        "--workers",
        metavar="WORKERS",
        help="How many workers to start. `auto` goes by the GPUs, the memory and the cores.",
    ),
]
Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="The run folder. By default a new one in reports/runs.")
]
Calibration = Annotated[
    str | None,
    Option("--calibration", metavar="FILE", help="Use the accumulation model that `calibrate` measured."),
]
Subject = Annotated[str, Argument(metavar="ID|BUNDLE", help="A case id, as a run prints it, or a bundle.")]
After = Annotated[list[str] | None, Option("--after", metavar="ID", help="A case to run first, in the same process.")]
Interpret = Annotated[bool, Option("--interpret", help="Use Triton's interpreter even if there is a GPU.")]
Simulate = Annotated[
    bool, Option("--simulate", help="Compile each launch for --arch, and execute that code on the CPU.")
]
Regressions = Annotated[
    Path | None,
    Option("--regressions", metavar="FILE", help="The regression file. By default moeverify-regressions.txt."),
]
Emulated = Annotated[
    bool, Option("--emulated", help="Say that the GPU is an emulator, so that results are labelled `emulated`.")
]

# These say what is checked, so a dropped value would be a pass on something that never ran.
_SUBJECTS = {"--kernel", "--suite", "--shapes", "--regressions", "--arch", "--shard", "--only"}


def worker_number(text: str) -> int | None:
    if text != "auto" and not (text.isascii() and text.isdigit()):
        raise UsageError(f"-n must be a number or auto, not {text!r}")
    return None if text == "auto" else int(text)


class RepeatAwareCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The arguments are first parsed as if every option could be repeated, which shows what would be lost."""
        collecting = copy(self)
        collecting.params = list(map(copy, self.params))
        single = [
            one for one in collecting.params if isinstance(one, TyperOption) and not (one.multiple or one.is_flag)
        ]
        for option in single:
            option.multiple = True
        values = collecting.make_parser(ctx).parse_args(list(args))[0]
        for flag in (option.opts[-1] for option in single if len(set(values.get(option.name) or ())) > 1):
            if flag in _SUBJECTS:
                raise UsageError(f"{ctx.info_name} takes one {flag}, but was given several. Run it once for each")
            print(f"moeverify: {flag} is given more than once, and the last counts", file=sys.stderr)
        return super().parse_args(ctx, args)
