"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    list[Path] | None, Option("--shapes", metavar="FILE", help="An aiter CSV table, tuned or untuned. May be repeated.")
]
Shard = Annotated[str | None, Option("--shard", metavar="I/N", help="Only the I-th of N parts, counting from 1.")]
Arch = Annotated[
    str | None,
    Option("--arch", metavar="ARCH", help="Whose number formats to use. By default the GPU's own, or gfx950's."),
]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", help="The deadline for each call of the kernel (120)."),
]
Workers = Annotated[
    str, Option("-n", "--workers", metavar="WORKERS", help="A number, or auto: by GPUs, memory and cores.")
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
Regressions = Annotated[
    Path | None,
    Option("--regressions", metavar="FILE", help="The regression file. By default moeverify-regressions.txt."),
]
Emulated = Annotated[bool, Option("--emulated", help="Label the GPU as an emulator.")]


def worker_number(text: str) -> int | None:
    if text != "auto" and not (text.isascii() and text.isdigit()):
        raise UsageError(f"-n must be a number or auto, not {text!r}")
    return None if text == "auto" else int(text)
