"""The adapters against a stand-in for aiter."""

import sys

import numpy as np
import pytest
import torch

from moeverify.ops import parse_case
from moeverify_kernels import aiter_triton

pytestmark = pytest.mark.usefixtures("stand_in")

CASES = {
    "moe_wgrad": {
        "wgrad:T=70,gated=0,data=exact,routing=offrank,block_size_m=16,layout=transposed": "passed",
        "wgrad:T=150,gated=0,routing=hot,block_size_m=32": "passed",
    },
    "stage1": {
        "stage1:T=70,data=exact,routing=hot,block_size_m=16": "passed",
        "stage1:T=2,E=9,swiglu_limit=1.5,bias=1,layout=padded": "passed",
        "stage1:activation=swiglu,bias=1,routing=dropped,requantize=0,inter_dim_pad=32": "passed",
        "stage1:routing=none": "passed",
        "stage1:T=0": "passed",
        "stage1:doweight=1": "gates after the activation",
        "stage1:activation=gelu": "but no gelu",
        "stage1:layout=stepped,strided=a": "stride 1 on the last axis of a",
    },
    "stage2": {
        "stage2:T=70,E=7,top_k=3,data=exact,routing=empty,block_size_m=16,bias=1": "passed",
        "stage2:top_k=1,doweight=0,inter_dim_pad=32,layout=odd": "passed",
        "stage2:layout=transposed,strided=a": "passed",
        "stage2:T=0": "passed",
        "stage2:routing=dropped": "none can be dropped",
        "stage2:bias=1,layout=stepped,strided=bias": "stride 1 on the last axis of bias",
    },
}


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_is_right_or_refuses(moeverify, stand_in, name):
    cases = [part for case in CASES[name] for part in ("--case", case)]
    spec = f"moeverify_kernels.aiter_triton:{name}"
    done = moeverify("run", "--kernel", spec, *cases, "-n", 1, "--out", "out", PYTHONPATH=str(stand_in))
    assert done.returncode == (0 if set(CASES[name].values()) == {"passed"} else 2), done.stdout + done.stderr
    results = {result["case"]: result for result in moeverify.results()}
    for case, outcome in CASES[name].items():
        result = results[parse_case(case).id]
        assert result["status"] == ("passed" if outcome == "passed" else "unsupported"), result
        assert outcome == "passed" or outcome in result["message"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("other.py", "ROCm's aiter is not installed"),
        ("aiter/__init__.py", "is not ROCm's .PyPI has an unrelated package"),
        ("aiter/ops/triton/moe/__init__.py", "has no aiter.ops.triton.moe.moe_wgrad, so it is probably too old"),
    ],
)
def test_a_missing_or_wrong_aiter_is_named(monkeypatch, tmp_path, file, cause):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ImportError, match=cause):
        aiter_triton.moe_wgrad(*[None] * 8)


def test_fnuz_is_refused():
    with pytest.raises(NotImplementedError, match=r"float8_e4m3fn, not torch\.float8_e4m3fnuz"):
        aiter_triton.stage2(torch.zeros(1, 1, 32, dtype=torch.float8_e4m3fnuz), *[None] * 5)


@pytest.mark.known_answers
def test_the_routing_is_aiters(aiter_data):
    with np.load(aiter_data / "known-answers" / "triton_gemm.npz", allow_pickle=False) as arrays:
        known = {key: torch.from_numpy(arrays[key]) for key in arrays.files}
    ids = known["logits"].topk(int(known["topk"])).indices.sort().values
    gates = known["logits"].gather(1, ids).softmax(1)
    routing = aiter_triton._route(ids.int(), gates, known["logits"].shape[1], int(known["block_m"]))
    arrays = {**vars(routing.data.expt_data), "gather_indx": routing.gather, "scatter_indx": routing.scatter}
    for name, array in {**arrays, "gate_scal": routing.data.gate_scal}.items():
        torch.testing.assert_close(array, known[name], msg=name)
