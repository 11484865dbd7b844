"""The adapters on pinned versions of SGLang and vLLM, which `scripts/shipped` unpacks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SHIPPED = Path(__file__).parents[2] / ".venv" / "shipped"
FUSED_MOE = Path("vllm/model_executor/layers/fused_moe/fused_moe.py")
FP8_BLOCKS = "gemm:N=160,K=256,a_format=fp8.1x128,w_format=fp8.128x128"
INT4 = "gemm:K=256,a_format=fp16,w_format=uint4.1x128.zp"
# Only on a CPU does a load outside a tensor get caught as it happens.
NO_GPU = {"TRITON_INTERPRET": "1"}


@pytest.fixture
def results(moeverify):
    def results(adapter, *arguments, folder=SHIPPED, **environment):
        if not (SHIPPED / (package := adapter.partition("_")[0])).exists():
            pytest.skip(f"needs `scripts/shipped {package}`")
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        kernel = f"--kernel=moeverify_kernels.{adapter}"
        moeverify("run", kernel, "--out=out", "-n1", *arguments, PYTHONPATH=path, **environment)
        return moeverify.results()

    return results


def test_sglangs_kernels_pass_as_they_ship(results):
    cases = ("gemm:bias=1,doweight=1,routing=offrank", FP8_BLOCKS, "gemm:a_format=fp16,w_format=int8.row")
    found = results("sglang_moe:fused_moe", *(f"--case={case}" for case in cases))
    assert [(result["status"], result["notes"]) for result in found] == [("passed", [])] * 3


@pytest.mark.long
def test_the_default_suite_finds_vllms_unmasked_gptq_load(results):
    found = results("vllm_moe:gptq_awq", "--shard=1/8", **NO_GPU)  # One worker needs 15 minutes for the whole suite.
    failed = [result for result in found if result["status"] not in ("passed", "unsupported")]
    assert any(
        "fused_moe.py:321" in result["message"] and "past the end of w" in result["message"] for result in failed
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("adapter", "case", "right", "planted", "cause"),
    [
        (
            "fused_moe",
            f"{FP8_BLOCKS},data=fine",
            "offs_ks * stride_bsk)",
            "offs_ks * stride_bsk).to(tl.bfloat16)",
            "rounded to bf16",
        ),
        ("fused_moe", FP8_BLOCKS, "BLOCK_SIZE_N // group_n", "BLOCK_SIZE_N", "past the end of w_scale"),
        ("gptq_awq", INT4, "(offs_k[:, None] % 2) * 4", "(1 - offs_k[:, None] % 2) * 4", "cause: swapped nibbles"),
        ("gptq_awq", INT4, "(offs_bn[None, :] % 2) * 4", "0", "cause: wrong zero points"),
    ],
)
def test_a_bug_planted_in_vllm_fails_with_its_cause(results, tmp_path, adapter, case, right, planted, cause):
    if (SHIPPED / FUSED_MOE).exists():
        shutil.copytree(SHIPPED / "vllm", tmp_path / "vllm", ignore=shutil.ignore_patterns("*.so", "third_party"))
        source = (SHIPPED / FUSED_MOE).read_text()
        assert right in source
        (tmp_path / FUSED_MOE).write_text(source.replace(right, planted))
    environment = NO_GPU if cause.startswith("past the end") else {}
    (result,) = results(f"vllm_moe:{adapter}", f"--case={case}", folder=tmp_path, **environment)
    assert result["status"] in ("mismatch", "memory")
    assert cause in result["message"]


@pytest.mark.long
def test_the_mutation_trial_changes_what_runs(results, moeverify):
    results("vllm_moe:mxfp8", "--suite=smoke")
    command = [sys.executable, "-m", "moeverify_suites.mutations", "out", "--mutants=12", "--cases=10"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(SHIPPED), *sys.path])}
    done = subprocess.run(command, cwd=moeverify.folder, env=environment, capture_output=True, text=True, timeout=600)
    outcomes = [line.split()[0] for line in done.stdout.splitlines()]
    assert (len(outcomes), set(outcomes)) == (12, {"caught", "survived"}), done.stderr
