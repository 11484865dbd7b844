"""No bound has moved since the release.

A line of `golden_bounds.txt` holds a name from NUMERICS, an id, and the FIGURES of each form that the output may take.
Each figure grows as the bound gets looser. `python tests/oracle/test_golden_bounds.py ID...` prints lines for ids.
"""

import math
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest
import torch

from moeverify.architectures import IEEE, architecture
from moeverify.child.loading import LoadedKernel
from moeverify.child.target import Target
from moeverify.child.trial import Trial
from moeverify.ops import case_type, op_names, parse_case
from moeverify.oracle.allowed import compare
from moeverify.oracle.output import OutputForm

GOLDEN = Path(__file__).parents[1] / "stored" / "golden_bounds.txt"
ROWS = [line.split() for line in GOLDEN.read_text().splitlines()]
# The architecture, whether its own accumulator sums, and what the kernel declares.
NUMERICS = {
    "ieee": ("gfx950", False, {}),
    "gfx942": ("gfx942", True, {}),
    "gfx950": ("gfx950", True, {}),
    "gfx1250": ("gfx1250", True, {}),
    "sm_90": ("sm_90", True, {}),
    "accumulate=output": ("gfx950", False, {"accumulate": "output"}),
    "extra_roundings=1": ("gfx942", False, {"extra_roundings": 1}),
}
FIGURES = (
    "inexact elements",
    "reach below",
    "reach above",
    "stored width",
    "scale codes",
    "drift",
    "noise",
    "RMS limit",
    "bias limit",
)
# It is compared exactly. `data=tiny` is left out, because two readings of the rule are allowed there.
QUANTIZER_FIGURES = ("passed with larger scales", "passed with smaller scales", "passed with other codes")
# Above float64's noise in another order of summation, and the eight digits that are stored.
TOLERANCE = 1e-6


def figures(numerics, case_id):
    """All that this file knows of the harness's internals is here."""
    arch, on_device, declared = NUMERICS[numerics]

    def kernel(topk_ids):
        raise AssertionError("only its declaration is used")

    kernel.moeverify = declared
    target = Target(arch, arch, "interpreted", 0, architecture(arch).accumulator if on_device else IEEE)
    trial = Trial(LoadedKernel.of("kernel", kernel), parse_case(case_id), target)
    problem, found = trial.draw(), []
    if problem.case.op == "quantize":
        codes, scales = problem.reference()
        other_codes = (codes.view(torch.uint8) ^ 1).view(codes.dtype)
        tallies = map(problem.compared, [(codes, scales + 1), (codes, scales - 1), (other_codes, scales)])
        return [tally.elements - tally.wrong for tally in tallies]
    form = problem.output_form(())
    pieces = [piece for piece in trial.expected(problem) if piece.estimate is not None]
    for zeros in OutputForm.zeros(form):
        columns = []
        for piece in pieces:
            stored = compare(piece.estimate, zeros.part(piece.rows, piece.columns))
            _, least, most = stored.scale_codes or [torch.zeros_like(stored.low)] * 3
            e = stored.estimate
            parts = (e.value, e.low, e.high, stored.high - stored.low, most - least, e.drift, e.noise)
            columns.append(torch.stack([part.double().flatten() for part in parts]))
        # The same wrong output takes a smaller share of a looser limit.
        accuracy = problem.judge(zeros, form, partial(trial.expected, problem), trial.numerics).accuracy
        limits = [1 / share if share else 0 for share in (accuracy.rms_share, accuracy.bias_share)]
        found += [*summary(*torch.cat(columns, dim=1)), *limits]
    return found


def summary(value, low, high, stored_width, scale_codes, drift, noise):
    """Sums that do not depend on the elements' order, and in which large elements do not drown small ones."""

    def total(part):
        share = (part / (value.abs() + high - low)).nan_to_num(0, 0, 0)
        # The root keeps the few elements that nearly cancel from drowning the rest.
        return float(share.clamp(min=0).sqrt().sum())

    reaches = total(value - low), total(high - value), total(stored_width)
    return int((high > low).sum()), *reaches, float(scale_codes.sum()), total(drift), total(noise)


def moved(numerics, case_id, stored):
    found = figures(numerics, case_id)
    assert len(found) == len(stored), f"{case_id} may be returned in other forms than it could"
    names = QUANTIZER_FIGURES if case_id.startswith("quantize:") else FIGURES
    return [
        f"{name} {'grew' if now > then else 'shrank'} from {then:.8g} to {now:.8g}"
        for name, then, now in zip(cycle(names), map(float, stored), found)
        if not math.isclose(now, then, rel_tol=TOLERANCE)
    ]


def test_every_op_with_bounds_has_golden_ones():
    assert {row[1].partition(":")[0] for row in ROWS} >= {op for op in op_names() if case_type(op).has_bounds}


@pytest.mark.parametrize("op", sorted({row[1].partition(":")[0] for row in ROWS}))
def test_no_bound_has_grown_or_shrunk(op):
    rows = [row for row in ROWS if row[1].startswith(f"{op}:")]
    changes = [
        f"{case_id} under {numerics}: {'; '.join(found)}"
        for numerics, case_id, *stored in rows
        if (found := moved(numerics, case_id, stored))
    ]
    assert not changes, "\n".join([f"{len(changes)} of {len(rows)} bounds have moved:", *changes])


def line(numerics, case_id):
    return " ".join([numerics, case_id, *(f"{figure:.8g}" for figure in figures(numerics, case_id))])


if __name__ == "__main__":
    for case_id in sys.argv[1:]:
        for numerics in NUMERICS:
            print(line(numerics, case_id))
