import json
from dataclasses import replace

import pytest
import torch

from moeverify.calibrate.experiments import TileProduct, measure
from moeverify.child.target import Conditions, Target
from moeverify.errors import UsageError
from moeverify.records.calibration import Calibration, Measurement, load_calibration
from moeverify.records.machine import Gpu, Machine
from moeverify_references.formats import BF16, power_of_two, round_to


def matrix_core(kept_bits, rounding, group=16):
    def binade(values):
        return power_of_two(torch.frexp(values).exponent - 1)

    def multiply(a, b):
        total = torch.zeros(len(a), len(b), 1, dtype=torch.float64)
        for first in range(0, a.shape[1], group):
            terms = torch.cat((total, a[:, None, first : first + group] * b[None, :, first : first + group]), -1)
            step = binade(terms.abs().amax(-1, keepdim=True)) * 2.0**-kept_bits
            total = ((terms / step).trunc() * step).sum(-1, keepdim=True)
            last_place = binade(total) * 2.0 ** -min(kept_bits, 23)
            total = rounding(total / last_place) * last_place
        return total[..., 0]

    return TileProduct(multiply, lambda a, b: (round_to(a, BF16), round_to(b, BF16)), has_wide_operands=True)


@pytest.mark.parametrize(
    ("kept_bits", "rounding", "name"),
    [(25, torch.trunc, "toward zero"), (24, torch.round, "nearest"), (13, torch.floor, "down")],
)
def test_a_simulated_core_is_measured_as_it_was_built(kept_bits, rounding, name):
    found = measure(matrix_core(kept_bits, rounding))
    assert (found.kept_bits, found.rounding, found.operand_bits) == (kept_bits, name, min(kept_bits, 23))


def calibration(bf16_bits):
    measurements = {
        "bf16": Measurement(bf16_bits, "down", None, {}),
        "fp32": Measurement(23, "nearest", 23, {}),
        "fp8": Measurement(22, "down", None, {}),
    }
    return Calibration("gfx950", "card", {}, measurements)


def test_a_worse_device_is_reported_wherever_its_model_is_used(tmp_path):
    path = tmp_path / "model.json"
    card = Gpu("card", "gfx950", 1, 1, "id", "0")
    machine = Machine("host", 1, 1, [card], {})
    assert calibration(24).shortfalls == []
    path.write_text(calibration(20).to_text())
    target = Target.on(machine, card, Conditions(calibration=str(path)))
    assert (target.accumulator.source, target.accumulator.kept_bits) == ("measured", 20)
    assert "worse than the built-in model, so the bounds are wider: bf16 sums keep 20 bits, not 24" in target.remarks[1]
    with pytest.raises(UsageError, match="measured on gfx950, but this GPU is gfx942"):
        Target.on(machine, replace(card, arch="gfx942"), Conditions(calibration=str(path)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1", "model.json is damaged: it is not JSON"),
        ('{"format_version": 2}', "format version 2"),
        (calibration(24).to_text().replace("22", "-3"), "kept_bits must be"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, cause):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_calibration(tmp_path / "model.json")


@pytest.mark.gpu
def test_this_gpu_is_within_its_model(moeverify):
    assert moeverify("calibrate", "--out", "model.json").returncode == 0
    assert moeverify("run", "--case", "stage2:", "--calibration", "model.json", "--out", "out").returncode == 0
    assert ": measured" in json.loads((moeverify.folder / "out" / "run.json").read_text())["remarks"][0]
