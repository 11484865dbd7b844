import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load

from moeverify.bundles import reproduce

# The script must not lean on an installed moeverify, or on its libraries.
ALONE = """
import runpy, sys
sys.path[:] = [entry for entry in sys.path if not entry.endswith(("harness", "references", "suites"))]
sys.modules.update(dict.fromkeys(["safetensors", "hypothesis", "pytest", "typer", "pandas", "filelock", "jinja2"]))
sys.argv[:] = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
KERNEL = """
import os, torch, triton, triton.language as tl

@triton.jit
def outer(grad, input, ids, gates, dw, routes, top_k, N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr):
    n, k, total = tl.arange(0, N)[:, None], tl.arange(0, K)[None, :], tl.zeros((N, K), tl.float32)
    for route in range(routes):
        gate = (tl.load(gates + route) if GATED else 1.0) * (tl.load(ids + route) == tl.program_id(0))
        row = route // top_k
        total += gate * tl.load(grad + row * N + n).to(tl.float32) * tl.load(input + row * K + k).to(tl.float32)
    tl.store(dw + (tl.program_id(0) * N + n) * K + k, total)

def wgrad(grad, input, topk_ids, topk_weights, top_k, weight_shape):
    dw, (experts, n, k) = grad.new_empty(weight_shape), weight_shape
    outer[(experts,)](grad, input, topk_ids, topk_weights, dw, topk_ids.numel(), top_k, n, k, "MENDED" in os.environ)
    return dw
"""
OTHERS = """
def sorted(grad, input, sorted_token_ids, expert_ids, weight_shape): ...

def refusing(grad, input, topk_ids, topk_weights, top_k, weight_shape):
    raise NotImplementedError("fp16 only")
"""


@pytest.mark.parametrize("tensors", ["--tensors", "--no-tensors"])
def test_a_bundles_script_stands_alone(moeverify, tensors):
    folder = moeverify.folder
    (folder / "mine.py").write_text(KERNEL)
    made = moeverify("bundle", "wgrad:T=5,N=16,K=16", "--kernel", "mine.py:wgrad", tensors, "--out", "b.zip")
    assert (made.returncode, "Its reproduce.py fails here too" in made.stdout) == (1, True)
    with zipfile.ZipFile(folder / "b.zip") as archive:
        archive.extractall(folder / "b")
    manifest = json.loads((folder / "b" / "bundle.json").read_text())
    assert manifest["input_hashes"].keys() == {"grad", "input", "topk_ids", "topk_weights"}
    assert (manifest["result"]["cause"], "torch" in manifest["environment"]["versions"]) == ("gates ignored", True)
    if tensors == "--tensors":
        assert load((folder / "b" / "tensors.safetensors").read_bytes())["0.grad"].shape == (5, 16)

    command, environment = [sys.executable, "-c", ALONE, "b/reproduce.py"], {**os.environ, "MENDED": "1"}
    mended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (mended.returncode, mended.stdout.splitlines()[-1]) == (0, "PASSED")
    assert ("not repaired" in mended.stdout, "not given" in mended.stdout) == (False, False)
    (folder / "others.py").write_text(OTHERS)
    for name, words in {"sorted": "holds no sorted_token_ids", "refusing": "refuses this case: fp16 only"}.items():
        if tensors == "--tensors" or name == "refusing":
            other = subprocess.run([*command, f"others.py:{name}"], cwd=folder, capture_output=True, text=True)
            assert (other.returncode, words in other.stdout) == (2, True), other.stdout
    if tensors == "--no-tensors":
        assert "cause: gates ignored" in moeverify("repro", "b", "--kernel", "mine.py:wgrad").stdout
        assert "never overwrites" in moeverify("bundle", "wgrad:", "--out", "b.zip").stderr


def test_the_script_lets_a_kernel_resize_its_buffers():
    with reproduce.HostileMemory() as memory:
        grown, freed = torch.empty(4, device=reproduce.DEVICE), torch.zeros(4, device=reproduce.DEVICE)
        grown.fill_(1).resize_(4096)
        freed.untyped_storage().resize_(0)
    memory.check_guards()
    assert (grown[:4] == 1).all()
    assert grown[4:].isnan().all()


def test_the_script_guards_what_a_custom_op_allocates():
    library = torch.library.Library("bundled", "DEF")
    library.define("overrun(Tensor x) -> Tensor")

    def overrun(x):
        result = torch.empty_like(x)
        assert result.isnan().all()
        memory._guards[-1][2][0] = 0  # The first byte past its end.
        return result

    library.impl("overrun", overrun, "CompositeExplicitAutograd")
    x = torch.ones(8, device=reproduce.DEVICE)
    with reproduce.HostileMemory() as memory:
        torch.ops.bundled.overrun(x)
    with pytest.raises(reproduce.Failure, match=r"wrote outside a buffer \[8\] that it allocated"):
        memory.check_guards()
