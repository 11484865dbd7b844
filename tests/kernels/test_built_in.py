"""What the suites, which check the built-in kernels' results, do not show of them."""

import subprocess
import sys
from contextlib import closing

import pytest

from moeverify.child.target import Conditions
from moeverify.ops import op_names
from moeverify.runner.checker import Checker
from moeverify.suites import built_in_kernel


@pytest.mark.parametrize(("arch", "path"), [("gfx950", "PATH=scaled"), ("gfx942", "FNUZ=True, PATH=decoded")])
def test_each_fp8_flavour_takes_its_own_path(machine, check, arch, path):
    with closing(Checker(machine, Conditions(arch))) as checker:
        for op in ("stage1", "stage2"):
            for data in ("rounding", "wide"):
                result = check(f"moe_{op}", f"{op}:T=70,D=160,I=160,data={data}", using=checker)
                assert (result.status, result.formats) == ("passed", arch)
                assert path in result.launches[0]


@pytest.mark.gpu
@pytest.mark.parametrize("op", op_names())
def test_none_waits_for_the_device(check, op):
    result = check(built_in_kernel(op), f"{op}:sequence=graph")
    assert (result.status, result.notes) == ("passed", [])


@pytest.mark.gpu
def test_a_kernel_that_cannot_be_captured_is_only_reported(check):
    result = check("plain:sound", "wgrad:sequence=graph")
    assert result.status == "passed"
    assert "cannot be captured" in result.notes[0]
    assert check("plain:sound", "wgrad:").status == "passed"


def test_plans_need_neither_torch_nor_triton():
    script = f"import sys; sys.path = {sys.path}; import moeverify_kernels.plans; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "moeverify_kernels.plans" in modules
    assert not {"torch", "triton", "moeverify"} & set(modules)
