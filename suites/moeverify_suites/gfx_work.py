"""Counts the work of the built-in kernels beside aiter's Triton kernels, in the simulator. Counters are not times.

    python -m moeverify_suites.gfx_work [ARCH]...

A whole layer is too large to simulate, so each case has two of a model's experts.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing

from moeverify.child.target import Conditions
from moeverify.ops import op_named, parse_case
from moeverify.outcome import Status
from moeverify.records.kernel_info import is_built_in
from moeverify.records.work import COUNTERS
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner

_PEERS = {"wgrad": "moe_wgrad", "stage1": "stage1", "stage2": "stage2"}
# (D, I) of DeepSeek-V4 and GPT-OSS.
_MODELS = ((7168, 512), (2880, 2880))
# By sort block, as in decoding and in prefill.
_TOKENS = {16: 8, 32: 28, 64: 60, 128: 120}


def case_ids() -> Iterator[str]:
    for block, tokens in _TOKENS.items():
        routing = f"T={tokens},E=2,top_k=2,block_size_m={block},sequence=once"
        for model_dim, inter_dim in _MODELS:
            yield f"stage1:{routing},D={model_dim},I={inter_dim}"
            yield f"stage2:{routing},D={model_dim},I={inter_dim}"
    yield "wgrad:T=384,E=2,top_k=2,N=1024,K=2048,gated=0,sequence=once"


def _counted(checker: Checker, spec: str, case_id: str) -> list[int] | None:
    """Matrix instructions, all instructions, bytes moved and bytes spilled. None if the kernel cannot run the case."""
    result = checker.check(checker.describe(spec), parse_case(case_id))
    if result.status is not Status.PASSED and is_built_in(spec):
        raise SystemExit(f"{spec} on {case_id}: {result.message}")
    if not result.work:
        return None
    work = result.work[0]
    instructions = sum(work.total(counter) for counter in COUNTERS if counter.endswith("_instructions"))
    return [work.total("matrix_instructions"), instructions, work.global_bytes, work.total("scratch_bytes")]


def main(architectures: Sequence[str]) -> None:
    print("ours over aiter's: matrix instructions, all instructions, bytes moved. Then our bytes spilled")
    for arch in architectures:
        with closing(Planner(Conditions(arch, simulate=True))) as planner, closing(planner.checker()) as checker:
            for case_id in case_ids():
                op = parse_case(case_id).op
                specs = (op_named(op).built_in, f"moeverify_kernels.aiter_triton:{_PEERS[op]}")
                ours, peers = (_counted(checker, spec, case_id) for spec in specs)
                assert ours is not None
                ratios = [f"{own / peer:.2f}" for own, peer in zip(ours[:3], peers, strict=False)] if peers else []
                print(
                    arch,
                    case_id,
                    ", ".join(ratios) or f"aiter's does not run; ours are {ours[:3]}",
                    ours[3],
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or ("gfx942", "gfx950"))
