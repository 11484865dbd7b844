"""An id gives a kernel the same bytes for ever.

A line of `golden_inputs.txt` holds a tier, a digest and an id. The release that first had the id made its digest, which
never changes. `python tests/cases/test_golden_inputs.py ID...` prints the lines for new ids.
"""

import hashlib
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from moeverify.architectures import IEEE
from moeverify.child.loading import LoadedKernel
from moeverify.child.sequences import run_sequence
from moeverify.child.target import Conditions, Target
from moeverify.child.trial import Trial
from moeverify.errors import UsageError
from moeverify.machine.leases import Lease
from moeverify.memory import Poison
from moeverify.ops import op_names, parse_case
from moeverify.outcome import Finding

GOLDEN = Path(__file__).parents[1] / "stored" / "golden_inputs.txt"

# These tables go into the digests. They are not read from the harness, so that a new argument changes nothing.
ACTIVATION = "activation swiglu_limit situ_beta situ_linear_beta"
STAGE = "a a_scale w w_scale bias doweight plan expert_mask inter_dim_pad"
ARGUMENTS = {
    "activation": f"z fnuz {ACTIVATION}",
    "align": "",
    "backward": "x w1 w2 grad activation swiglu_limit",
    "gate_grad": "grad route_out",
    "router": "logits scoring score_after_top_k bias num_groups topk_groups renormalize scaling_factor",
    "dgrad": "grad weight grad_per_route input_per_route",
    "gemm": "a a_scale a_global_scale w w_scale w_zero w_global_scale bias doweight input_per_route",
    "moe": f"x w1 w1_scale w2 w2_scale bias1 bias2 fnuz doweight_stage1 inter_dim_pad intermediates {ACTIVATION}",
    "quantize": "x fnuz mx_format scale_rule",
    "reduce": "route_out out_mode plan",
    "sort": "expert_mask",
    "stage1": f"{STAGE} requantize {ACTIVATION}",
    "stage2": f"{STAGE} out_mode sorted_rows reduce",
    "wgrad": "grad input weight_shape grad_per_route input_per_route",
}
PLAIN = "topk_ids topk_weights top_k num_experts block_size_m"
ALIGNED = "sorted_token_ids expert_ids num_tokens_post_padded topk_weights top_k block_size_m"
PACKED = "sorted_ids sorted_weights sorted_expert_ids num_valid_ids top_k block_size_m"
# It is told neither the gates nor the padded total.
GATELESS = "sorted_token_ids expert_ids top_k num_experts block_size_m"
OPTIONAL_GATES = "topk_ids topk_weights=None"
EVERY_ROUTING = (PACKED, ALIGNED, PLAIN, GATELESS, OPTIONAL_GATES)
GROUPED = "group_sizes group_ends group_starts row_weights row_routes block_starts block_map out"
ROUTINGS = {
    "gemm": (ALIGNED, GROUPED, "gather_index scatter_index", "expert_num_tokens slab_weights", "topk_ids expert_map"),
    "align": (PLAIN,),
    "sort": (PLAIN,),
    "quantize": ("",),
    "activation": ("",),
    "backward": (PLAIN,),
    "gate_grad": ("topk_ids top_k num_experts", "group_starts", ""),
    "router": ("top_k",),
    "reduce": ("topk_ids top_k num_experts", "top_k"),
}
# For ids that hold a field which came after their op did: that field, and what each of their kernels names.
LATER_KERNELS = {
    "wgrad": ("a_format", *(f"grad_scale input_scale {names}" for names in (PLAIN, "padded_starts padded_weights"))),
    "dgrad": ("a_format", f"grad_scale weight_scale {PLAIN}"),
    "reduce": ("gated", "topk_ids topk_weights num_local_tokens", "scatter_index row_weights row_experts"),
    "sort": ("num_local_tokens", f"num_local_tokens {PLAIN}"),
}
# Each gets a kernel of its own, since a layout that cannot hold the shape would hide the others.
WEIGHT_LAYOUTS = ("w shuffled", "w_scale shuffled", "w_scale cdna4", "w_scale gfx1250")
LAYOUTS = {
    "stage1": (
        *WEIGHT_LAYOUTS,
        *("a_scale tiled", "w gate_up_tiles shuffled", "w gate_up_rows", "w_scale gate_up_tiles shuffled"),
        *("w_scale gate_up_rows", "bias gate_up_tiles", "bias gate_up_rows"),
    ),
    "stage2": (*WEIGHT_LAYOUTS, "a_scale tiled"),
    "moe": ("w1 gate_up_tiles shuffled", "w1_scale gate_up_rows", "bias1 gate_up_rows", "w2_scale shuffled"),
}
FNUZ, FN = "gfx942", "gfx950"
NAN, JUNK = "NaN", "junk"
ANY_ANSWER = Mock()
SEQUENCES_WITH_OTHER_INPUTS = ("refill", "grow", "linear", "permuted", "zero_padded", "resorted")


def received(case_id, arch, calls, device):
    """A description of what each (kernel, poison) gets. With no poison, of each call in the case's sequence.

    All that this file knows of the harness's internals is here.
    """
    case, problem, seen = parse_case(case_id), None, []
    target = Target(arch, arch, "interpreted" if device == "cpu" else "device", 0, IEEE)

    def call(problem, staged, *_, **__):
        seen.append(described(staged.arguments))
        return ANY_ANSWER

    for kernel, poison in calls:
        trial = Trial(LoadedKernel.of("kernel", kernel), case, target)
        trial.call, trial.judge, trial.judge_again = call, lambda *_: None, lambda *_: None
        problem = problem or trial.draw()
        try:
            if poison:
                call(problem, trial.stage(problem, Poison(poison)))
            elif case.sequence in SEQUENCES_WITH_OTHER_INPUTS:
                run_sequence(trial, problem)
        except (Finding, UsageError):
            seen.append("refused")
    return seen


def described(arguments):
    return [
        (name, described_tensor(value) if isinstance(value, torch.Tensor) else repr(value))
        for name, value in sorted(arguments.items())
    ]


def described_tensor(tensor):
    if not tensor.numel():  # It has no address, and its strides mean nothing.
        return str(tensor.dtype), tuple(tensor.shape)
    storage = tensor.untyped_storage()
    if storage.nbytes() > max(1 << 31, 64 * tensor.nbytes):  # Far rows, between which nothing is ever written.
        memory = tensor.contiguous().flatten().view(torch.uint8)
    else:  # With the poison in its gaps.
        memory = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
    content = hashlib.sha256(memory.cpu().numpy()).hexdigest()
    # The CPU's allocator aligns to no more than 64 bytes.
    return str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 64, content


def kernel_naming(names, **declared):
    def kernel():
        raise AssertionError("only its signature is used")

    parts = (name.partition("=") for name in names.split())
    kernel.__signature__ = Signature(
        [Parameter(name, Parameter.KEYWORD_ONLY, default=None if has else Parameter.empty) for name, has, _ in parts]
    )
    kernel.moeverify = declared
    return kernel


@cache
def kernels_of(op):
    """(one for each way to take the routing, one for each layout)."""
    routed = [kernel_naming(f"{ARGUMENTS[op]} {routing}") for routing in ROUTINGS.get(op, EVERY_ROUTING)]
    preshuffled = [
        kernel_naming(f"{name} {routing}", layouts={name: steps})
        for name, *steps in map(str.split, LAYOUTS.get(op, ()))
        for routing in ((PACKED, ALIGNED) if "tiled" in steps else ("",))
    ]
    return routed, preshuffled


def digest(case_id, is_large=False, device="cpu"):
    op = case_id.partition(":")[0]
    routed, preshuffled = kernels_of(op)
    if op in LATER_KERNELS and LATER_KERNELS[op][0] in case_id:
        routed = [kernel_naming(f"{ARGUMENTS[op]} {names}") for names in LATER_KERNELS[op][1:]]
    if is_large:  # Each sorted form once.
        calls = {FNUZ: [(routed[0], NAN)], FN: [(routed[:2][-1], JUNK)]}
    else:
        # Every kernel meets both flavours and both poisons, and the first meets all four pairs.
        calls = {
            FNUZ: [*((kernel, NAN) for kernel in (*routed, *preshuffled)), (routed[0], JUNK)],
            FN: [*((kernel, JUNK) for kernel in (*routed, *preshuffled)), (routed[0], NAN), (routed[0], None)],
        }
    seen = [received(case_id, arch, calls[arch], device) for arch in calls]
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:10]


def golden(tier):
    rows = map(str.split, GOLDEN.read_text().splitlines())
    return {case_id: stored for its, stored, case_id in rows if its == tier}


def test_every_op_has_golden_inputs():
    assert {case_id.partition(":")[0] for case_id in golden("quick")} == set(op_names())


def runs(tier, *marks):
    """One test for each op of the tier, so that workers can share them."""
    for op in sorted({case_id.partition(":")[0] for case_id in golden(tier)}):
        yield pytest.param(tier, op, "cpu", marks=marks)
        yield pytest.param(tier, op, "cuda", marks=[*marks, pytest.mark.gpu])


@contextmanager
def room_on_gpu(machine, case_id):
    """A far operand takes up to 10 GiB. As a child does, wait for the memory and give it back."""
    lease = Lease(machine.gpus[:1])
    try:
        with lease.memory(Target.on(machine, lease.gpu, Conditions()).memory_needed(parse_case(case_id))):
            yield
            torch.cuda.empty_cache()
    finally:
        lease.release()


@pytest.mark.parametrize(
    ("tier", "op", "device"), [*runs("quick"), *runs("long", pytest.mark.long), *runs("large", pytest.mark.long)]
)
def test_an_id_always_gives_the_same_bytes(machine, tier, op, device):
    stored = {case_id: then for case_id, then in golden(tier).items() if case_id.startswith(f"{op}:")}
    changed = []
    for case_id, then in stored.items():
        with room_on_gpu(machine, case_id) if device == "cuda" else nullcontext():
            if digest(case_id, tier == "large", device) != then:
                changed.append(case_id)
    assert not changed, "\n".join([f"{len(changed)} of {len(stored)} ids give a kernel other arguments:", *changed])


if __name__ == "__main__":
    for case_id in sys.argv[1:]:
        print("quick", digest(case_id), case_id)
