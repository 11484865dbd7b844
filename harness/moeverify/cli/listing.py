"""moeverify list"""

import signal
import sys

from moeverify.cli import options


def list_cases(
    op: options.Ops = None,
    kernel: options.Kernels = None,
    suite: options.Suites = None,
    case: options.Cases = None,
    shapes: options.Shapes = None,
    shard: options.Shard = None,
    arch: options.Arch = None,
    regressions: options.Regressions = None,
) -> None:
    """Print the ids of the cases that `run` would check, one to a line."""
    from moeverify.child.target import Conditions
    from moeverify.ops import op_names
    from moeverify.runner.selection import Selection

    selection = Selection(op or (), suite or (), case or (), shapes or (), shard).with_saved(regressions)
    conditions = Conditions(arch)
    selection.check()
    if kernel is None:
        ids = [found.id for found in selection.cases(dict.fromkeys(selection.implied_ops() or op_names()))]
    else:
        from moeverify.runner.planning import make_plan

        assignments = make_plan(kernel, selection, conditions).assignments
        ids = list(dict.fromkeys(case_id for assignment in assignments for case_id in assignment.planned))
    for remark in selection.remarks:
        print(remark, file=sys.stderr)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # For `| head`.
    sys.stdout.writelines(f"{case_id}\n" for case_id in ids)
