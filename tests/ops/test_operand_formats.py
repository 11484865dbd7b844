"""A declared format gets the whole treatment: its data, the references, `verify` and the commands."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import moeverify
from moeverify.formats.quantized import element_values
from moeverify.memory import as_bits
from moeverify.ops import parse_case
from moeverify.ops.problem import draw_problem
from moeverify_references import dequantize_blocks, gemm
from moeverify_references.formats import unpack_nibbles
from moeverify_suites.specimens.bases.torch_formats import Stored, TorchGemm

SPECIMENS = "moeverify_suites.specimens"
FAULTY = f"{SPECIMENS}.faulty.torch_formats:gemm_adds_one_to_zero_points"
SOUND = f"{SPECIMENS}.sound.torch_formats:gemm_decodes_to_fp32"
CASE = "gemm:a_format=bf16,w_format=uint4.1x32.zp,routing=dropped,data=rounding"
PAIRS = [
    ("fp8.1x128", "fp8.128x128"),
    ("e5m2.tensor", "int8.row"),
    ("bf16", "uint4.1x32.zp"),
    ("fp16", "uint8.16x64"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp8"),
]


def draw(pair, fields):
    case = parse_case(f"gemm:a_format={pair[0]},w_format={pair[1]},{fields}")
    return draw_problem(case, torch.device("cpu"), torch.float8_e4m3fn)


def test_the_references_agree_with_a_loop():
    codes, scales, zeros = torch.arange(30).view(2, 3, 5), torch.arange(1, 9).view(2, 2, 2), torch.full((2, 2, 2), 3)
    w = dequantize_blocks(codes, scales, (2, 4), zeros)
    assert w.tolist() == [
        [[(int(codes[e, n, k]) - 3) * int(scales[e, n // 2, k // 4]) for k in range(5)] for n in range(3)]
        for e in (0, 1)
    ]
    a, ids, gates = torch.arange(10.0).view(2, 5), torch.tensor([[1, 0], [-1, 1]]), torch.tensor([[2.0, 3], [4, 5]])
    y = gemm(a, w, ids, gates, bias=torch.ones(2, 3))
    for token, slot in ((0, 0), (0, 1), (1, 1)):
        assert torch.equal(y[token, slot], gates[token, slot] * (w[ids[token, slot]] @ a[token].double() + 1))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_wide_data_holds_every_finite_code(pair):
    for operand in draw(pair, "T=70,N=128,K=64,data=wide").inputs:
        if operand.format.is_quantized:
            codes = as_bits(operand.values).view(torch.uint8)
            held = (unpack_nibbles(codes) if operand.format.packing == 2 else codes).unique()
            finite = element_values(operand.format, operand.values.dtype).isfinite().nonzero()[:, 0]
            assert held.tolist() == finite.tolist()


def test_neighbouring_scales_differ_strongly_and_are_no_powers_of_two():
    scales = draw(PAIRS[0], "N=300,K=416").operands["w_scale"]
    assert scales.shape == (4, 3, 4)
    assert (scales.frexp().mantissa != 0.5).all()
    assert (scales[..., 1:] / scales[..., :-1]).log2().abs().median() > 1


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_verify_judges_real_tensors(pair):
    problem = draw(pair, "N=160,K=256")
    tensors, ids = problem.operands, problem.routes.topk_ids
    a, w = (
        Stored(fmt, *(tensors.get(name + part) for part in ("", "_scale", "_zero", "_global_scale")))
        for name, fmt in zip("aw", pair, strict=True)
    )
    y = TorchGemm().by_route(a, w, ids)
    arguments = {**tensors, "topk_ids": ids, "a_format": pair[0], "w_format": pair[1], "arch": "gfx950"}
    assert moeverify.verify(y.to(problem.result_dtype), op="gemm", **arguments)
    assert not moeverify.verify((y * 0.98).to(problem.result_dtype), op="gemm", **arguments)


def test_a_failure_is_shrunk_bundled_and_reproduced(moeverify):
    case = CASE.replace("bf16", "fp16")
    smallest = moeverify("shrink", case, f"--kernel={FAULTY}").stdout.splitlines()[-1]
    assert (smallest.startswith("gemm:T=1,E=1,top_k=1,"), "w_format=uint4.1x32.zp" in smallest) == (True, True)
    bundled = moeverify("bundle", case, f"--kernel={FAULTY}", "--out=b.zip")
    assert "Its reproduce.py fails here too" in bundled.stdout, bundled.stdout + bundled.stderr
    with zipfile.ZipFile(moeverify.folder / "b.zip") as archive:
        archive.extractall(moeverify.folder / "b")
    script = [sys.executable, moeverify.folder / "b" / "reproduce.py", SOUND]
    assert subprocess.run(script, capture_output=True, text=True).stdout.endswith("PASSED\n")
    assert "cause: wrong zero points" in moeverify("repro", "b.zip", f"--kernel={FAULTY}").stdout


def test_it_is_timed_and_reported(moeverify):
    moeverify.program = [sys.executable, str(Path(__file__).parents[1] / "subjects" / "fake_device.py")]
    done = moeverify("bench", f"--kernel={SOUND}", f"--case={CASE}", "--seconds=0.02", "--out=out")
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = moeverify.results()
    assert result["timing"]["baseline_microseconds"] > 0
    assert "w_format" in (moeverify.folder / "out" / "results.csv").read_text().splitlines()[0]
    assert "uint4.1x32.zp" in (moeverify.folder / "out" / "report.html").read_text()
