"""The adapters hand aiter only what its kernels for the architecture can take."""

import pytest

from moeverify.child.sequences import run_sequence
from moeverify.outcome import Finding
from moeverify_kernels.opus_plans import STAGE1_PLANS, STAGE2_PLANS

OPUS_CASES = {
    "stage1": f"stage1:T=3,E=2,D=1024,I=32,plan={STAGE1_PLANS[0].name}",
    "stage2": f"stage2:T=3,E=2,D=64,I=256,plan={STAGE2_PLANS[0].name}",
    "reduce": "reduce:T=3",
}


@pytest.fixture
def outcome_on(trial_of, monkeypatch):
    def outcome(arch, name, case_id):
        monkeypatch.setenv("STAND_IN_ARCH", arch)
        trial = trial_of(f"moeverify_kernels.{name}", case_id)
        try:
            run_sequence(trial, trial.draw())
        except Finding as finding:
            return f"{finding.status}: {finding.message}"
        return "passed"

    return outcome


@pytest.mark.parametrize("op", OPUS_CASES)
def test_opus_is_refused_except_on_gfx950(outcome_on, op):
    assert outcome_on("gfx950", f"aiter_opus:{op}", OPUS_CASES[op]) == "passed"
    for arch in ("gfx942", "gfx1250"):
        outcome = outcome_on(arch, f"aiter_opus:{op}", OPUS_CASES[op])
        assert outcome.startswith("unsupported"), outcome
        assert f"only for gfx950, not for {arch}" in outcome


@pytest.mark.parametrize(
    ("op", "fields", "operand"),
    [
        *(("stage1", f"layout={layout}", "a_scale") for layout in ("stepped", "transposed", "padded", "offset")),
        ("stage1", "D=32,layout=transposed", "a_scale"),
        ("stage2", "layout=stepped", "w_scale"),
        ("stage2", "I=32,layout=transposed", "w_scale"),
    ],
)
def test_scales_that_gluon_cannot_read_are_refused_only_on_gfx1250(outcome_on, op, fields, operand):
    name, case_id = f"aiter_triton:{op}", f"{op}:T=5,{fields},strided={operand}"
    assert outcome_on("gfx950", name, case_id) == "passed"
    outcome = outcome_on("gfx1250", name, case_id)
    assert outcome.startswith("unsupported"), outcome
    assert ("on gfx1250" in outcome, operand in outcome) == (True, True)


@pytest.mark.parametrize(
    "case_id",
    [
        "stage1:T=5,layout=stepped,strided=w_scale",
        "stage1:T=5,D=32,layout=transposed,strided=w_scale",
        "stage2:T=5,inter_dim_pad=32",
        "stage2:T=5,layout=stepped,strided=a_scale",
        "stage2:T=5,I=32,layout=transposed,strided=a_scale",
        "stage2:T=5,layout=odd",
    ],
)
def test_the_scales_that_an_adapter_makes_suit_gluon(outcome_on, case_id):
    assert outcome_on("gfx1250", f"aiter_triton:{case_id[:6]}", case_id) == "passed"
