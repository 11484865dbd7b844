"""A signature or a call that meant an op in the first release means it still, whatever ops and arguments are added.

`signatures.txt` and `calls.txt` hold that release's answers. `name=` has a default, and `name:2` has two axes.
"""

import sys
from dataclasses import replace
from inspect import Parameter, Signature
from pathlib import Path

import pytest
import torch

from moeverify import ops
from moeverify.architectures import IEEE
from moeverify.child.given import op_of
from moeverify.child.loading import LoadedKernel
from moeverify.child.target import Target
from moeverify.child.trial import Trial
from moeverify.errors import UsageError
from moeverify.memory import Poison
from moeverify.records.kernel_info import known_parameters
from moeverify.runner.planning import kernels_by_op


def table(name):
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return {names: op for op, _, names in (line.partition(" ") for line in lines)}


SIGNATURES, CALLS = table("signatures.txt"), table("calls.txt")
# Each op's longest signature without defaults names all that the release offered it, routing aside.
RELEASED = {
    op: set(max((names for names in SIGNATURES if SIGNATURES[names] == op and "=" not in names), key=len).split())
    for op in sorted(set(SIGNATURES.values()))
}
SORTED = {
    *("sorted_token_ids", "expert_ids", "num_tokens_post_padded"),
    *("sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"),
}
LIKELY_ARGUMENTS = ("out", "a_format", "w_format", "w_zero", "group_sizes", "row_weights", "logits")

# The operands and the other arguments. `greedy` offers every name in the table, so it fits each signature best.
LATER_OPS = {
    "later_router": (("logits",), ("renormalize", "temperature")),
    "later_greedy": ((), tuple({name.rstrip("=") for names in SIGNATURES for name in names.split()})),
}
OP_SOURCE = """
from moeverify.cases.case import Case
from moeverify.ops import Op

class Later(Case):
    op, operands = {!r}, {!r}

OP = Op(Later, "none", other_arguments={!r})
"""


@pytest.fixture
def add_ops(tmp_path, monkeypatch):
    def add(*names):
        for name in names:
            (tmp_path / name).mkdir()
            (tmp_path / name / "__init__.py").write_text(OP_SOURCE.format(name, *LATER_OPS[name]))
        monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(tmp_path)])
        ops.op_names.cache_clear()
        assert set(names) <= set(ops.op_names())

    yield add
    ops.op_names.cache_clear()
    for name in LATER_OPS:
        sys.modules.pop(f"{ops.__name__}.{name}", None)
        vars(ops).pop(name, None)


def add_arguments(monkeypatch, op, *names):
    usual = ops.op_named(op)
    monkeypatch.setattr(f"moeverify.ops.{op}.OP", replace(usual, other_arguments=(*usual.other_arguments, *names)))


def op_of_signature(names):
    def function():
        raise AssertionError("only its signature is used")

    parts = (name.partition("=") for name in names.split())
    function.__signature__ = Signature(
        [Parameter(name, Parameter.KEYWORD_ONLY, default=None if has else Parameter.empty) for name, has, _ in parts]
    )
    kernel = LoadedKernel.of("file.py:kernel", function).info()
    try:
        (op,) = kernels_by_op(kernel.spec, (), lambda spec: kernel)
    except UsageError as error:
        return f"refused: {error}"
    return op


def op_of_call(names):
    axes = dict(name.split(":") for name in names.split())
    try:
        return op_of({name: torch.zeros([1] * int(axes[name])) for name in axes}, None)
    except UsageError as error:
        return f"refused: {error}"


@pytest.mark.parametrize("later", [(), ("later_router",), ("later_greedy",)], ids=str)
def test_a_later_op_takes_nothing_from_a_released_one(later, add_ops):
    add_ops(*later)
    assert {names: op_of_signature(names) for names in SIGNATURES} == SIGNATURES
    assert {names: op_of_call(names) for names in CALLS} == CALLS


@pytest.mark.parametrize("op", RELEASED)
def test_a_later_argument_takes_nothing_from_another_op(op, monkeypatch):
    add_arguments(monkeypatch, op, *LATER_OPS["later_greedy"][1])
    assert {names: op_of_signature(names) for names in SIGNATURES} == SIGNATURES


@pytest.mark.parametrize(
    ("meant", "names"),
    [
        ("gemm", "a w topk_ids"),  # The stages tied.
        ("gemm", "a w topk_ids requantize= input_per_route out"),  # stage1 fitted best, but lacked two.
        ("later_router", "logits top_k temperature="),
    ],
)
def test_a_later_op_wins_where_the_release_refused(meant, names, add_ops):
    add_ops("later_router")
    assert op_of_signature(names) == meant


def test_a_later_op_wins_a_call_that_the_release_refused():
    assert op_of_call("a:2 w:3 topk_ids:2") == "gemm"
    assert op_of_call("a:2 w:3 a_scale:2 w_scale:3 topk_ids:2") == "stage1"


def test_a_later_argument_decides_only_what_the_release_refused(monkeypatch):
    add_arguments(monkeypatch, "stage2", "later_1", "later_2")
    stage = "a a_scale w w_scale topk_ids"
    assert op_of_signature(f"{stage} activation= later_1= later_2=") == "stage1"
    assert op_of_signature(f"{stage} activation= later_1 later_2") == "stage2"
    assert op_of_signature(f"{stage} later_1") == "stage2"


def test_withheld_routing_was_a_refusal_even_with_a_default(monkeypatch):
    names = "x fnuz= mx_format= scale_rule= top_k="
    assert "not an argument of quantize" in op_of_signature(names)
    add_arguments(monkeypatch, "moe", "later_1", "later_2")
    assert op_of_signature(f"{names} later_1 later_2") == "moe"


def test_a_tie_is_still_refused():
    assert "stage1 or stage2" in op_of_signature("a a_scale w w_scale topk_ids")
    assert "do not tell the op" in op_of_call("grad:2 input:2 weight:3 topk_ids:2")


@pytest.mark.parametrize("op", RELEASED)
def test_a_default_that_the_release_left_alone_is_left_alone(op):
    """An argument that a released op gains may go only to a kernel that requires it, or asks in its declaration."""
    today = {name for other in ops.op_names() for name in known_parameters(other)}
    routing = {"topk_ids", "topk_weights", "top_k", "num_experts", "block_size_m", *SORTED}
    offered = RELEASED[op] - SORTED
    left_alone = {*today, *LIKELY_ARGUMENTS} - offered - routing

    def kernel():
        raise AssertionError("only its signature is used")

    names = sorted(offered | left_alone)
    kernel.__signature__ = Signature([Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names])
    target = Target("gfx950", "gfx950", "interpreted", 0, IEEE)
    trial = Trial(LoadedKernel.of("kernel", kernel), ops.parse_case(f"{op}:"), target)
    assert trial.stage(trial.draw(), Poison.NAN).arguments.keys() == offered
