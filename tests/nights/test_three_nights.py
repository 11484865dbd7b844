from moeverify.ops import parse_case
from moeverify.records.night import load_night

SETTINGS = """
[tool.moeverify]
kernels = ["my kernels.py:wgrad"]
suites = ["smoke"]
fuzz-minutes = {minutes}
shrink-seconds = {seconds}
compile = []
workers = 1
"""
KERNEL = """
import torch

import moeverify


@moeverify.kernel(supports=lambda case: case.layout == "contiguous" and case.dtype == "bf16" and case.T <= 40)
def wgrad(grad, input, topk_ids, topk_weights, weight_shape):
    dw = torch.zeros(weight_shape, dtype=grad.dtype, device=grad.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero().T
        dw[expert] = (grad[tokens].float() * topk_weights[tokens, slots, None]).T @ input[tokens].float()
    return dw
"""


def test_a_fault_planted_between_nights_leads_the_report_and_never_becomes_the_baseline(moeverify):
    def night(minutes=0, seconds=0):
        (moeverify.folder / "pyproject.toml").write_text(SETTINGS.format(minutes=minutes, seconds=seconds))
        done = moeverify("nightly", TRITON_INTERPRET="1")
        folder = max((moeverify.folder / "reports" / "runs").iterdir())
        return done, folder, load_night(folder)

    kernel = moeverify.folder / "my kernels.py"
    kernel.write_text(KERNEL)
    assert moeverify("save", "wgrad:T=29,data=exact").returncode == 0
    done, first, good = night(minutes=0.001)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "wgrad, bench: skipped. This machine has no GPU" in done.stdout
    assert f"--seed={good.seed}" in good.steps[1].command
    kept = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}

    kernel.write_text(KERNEL.replace("return dw", "return dw * 2 if len(grad) > 20 else dw"))
    done, second, bad = night(seconds=300)
    assert done.returncode == 1, done.stdout + done.stderr
    (fault,) = bad.faults
    shrunk = parse_case(fault.result.case)
    assert (shrunk.T, shrunk.E, fault.result.cause, fault.is_shrunk) == (21, 1, "constant factor", True)
    assert parse_case("wgrad:T=29,data=exact").id in fault.cases
    assert "--kernel 'my kernels.py:wgrad'" in fault.result.repro
    for report in (done.stdout, *((second / name).read_text() for name in ("report.md", "report.html"))):
        assert report.replace("\\", "").partition("wgrad:T=")[2].startswith(shrunk.id.removeprefix("wgrad:T="))
    assert list(bad.comparison.environment) == ["source of wgrad"]

    done, third, still = night()
    assert (done.returncode, still.baseline) == (1, first.name)
    assert [(one.since, one.result.case) for one in still.faults] == [(second.name, shrunk.id)]
    assert [(point.name, point.exit_status) for point in still.history] == [
        (first.name, 0),
        (second.name, 1),
        (third.name, 1),
    ]
    assert kept == {path: path.read_bytes() for path in kept}
