import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

KERNEL = """
import torch
import triton
import triton.language as tl


@triton.jit
def _sum(out, routes, top_k, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in range(top_k):
        total += tl.load(routes + (tl.program_id(0) * top_k + slot) * width + column, column < width, 0.0)
    tl.store(out + tl.program_id(0) * width + column, total, column < width)


def reduce(route_out, top_k):
    out = torch.empty_like(route_out[:, 0])
    _sum[(len(out),)](out, route_out, top_k, out.shape[1], 64)
    return out
"""


@pytest.mark.long
def test_a_change_is_caught_unless_it_alters_nothing(moeverify, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "kernel.py").write_text(KERNEL)
    roots = [tmp_path, *(ROOT / root for root in ("harness", "kernels", "references", "suites"))]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, roots)), "TRITON_INTERPRET": "1"}
    case = "reduce:T=5,D=40,data=exact,routing=uniform"
    assert not moeverify("run", "--kernel", "mine.kernel:reduce", "--case", case, "--out", "out", **settings).returncode
    command = [sys.executable, "-m", "moeverify_suites.mutations", tmp_path / "out"]
    lines = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True).stdout.splitlines()
    outcomes = {line.partition(": ")[2]: line.split()[0] for line in lines}
    assert outcomes["0.0  ->  1.0"] == "survived"
    assert outcomes["tl.program_id(0) * top_k + slot  ->  tl.program_id(0) * top_k - slot"] == "caught"
