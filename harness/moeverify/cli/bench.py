"""moeverify bench"""

from dataclasses import replace

from moeverify.cli import options
from moeverify.errors import UsageError


def bench(
    op: options.Ops = None,
    kernel: options.Kernel = None,
    case: options.Cases = None,
    shapes: options.Shapes = None,
    arch: options.Arch = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    calibration: options.Calibration = None,
) -> None:
    """Verify kernels on model shapes, and time those that pass beside PyTorch. Needs a GPU."""
    from moeverify.cli.conduct import conduct
    from moeverify.execution.conditions import Conditions
    from moeverify.runs.planning import make_plan
    from moeverify.runs.recording import Recorder
    from moeverify.runs.selection import Selection

    selection = Selection(op or (), None if case or shapes else "bench", case or (), shapes)
    plan = make_plan(kernel, selection, Conditions(arch, timeout, calibration=calibration))
    if not plan.machine.gpus:
        raise UsageError("bench needs a GPU: the interpreter's times say nothing of a kernel. Try `moeverify doctor`")
    conduct(replace(plan, timed=True), Recorder(plan, out), len(plan.machine.gpus))
