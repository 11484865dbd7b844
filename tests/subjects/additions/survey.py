"""Run by a harness that has the additions. It prints what happens to each kernel of kernels.py, as JSON."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from moeverify.child.target import Conditions
from moeverify.ops import parse_case
from moeverify.runner.checker import Checker
from moeverify.runner.planning import Planner
from moeverify.suites import suite_cases

KERNELS = Path(__file__).with_name("kernels.py")
MORE = ("data=exact,sequence=linear", "data=exact,sequence=permuted", "data=wide,layout=transposed", "routing=dropped")

with closing(Planner(Conditions())) as planner:
    machine = replace(planner.machine, gpus=[])
found = {}
with closing(Checker(machine, Conditions())) as checker:

    def check(name, op, cases):
        kernel = checker.describe(f"{KERNELS}:{name}")
        kernel.check_signature(op)
        results = (checker.check(kernel, case) for case in kernel.fitted(cases))
        found[name] = [(result.case, result.status, result.cause, result.message) for result in results]

    for op in ("wgrad", "dgrad", "stage1", "stage2", "moe"):
        check(op, op, [*suite_cases("smoke", op)[::3], *(parse_case(f"{op}:{fields}") for fields in MORE)])
        for planted in ("scales", "late"):
            check(f"{op}_{planted}", op, [parse_case(f"{op}:data=rounding")])
    check("stage2_on_tokens", "stage2", [parse_case(f"stage2:{fields}") for fields in MORE])
    check("dgrad_reusing_its_output", "dgrad", [parse_case("dgrad:sequence=refill")])
    kernel = checker.describe(f"{KERNELS}:dgrad")
    found["refused"] = [checker.check(kernel, parse_case(f"dgrad:{f}")).message for f in ("", "w_format=int8.row")]
print(json.dumps(found))
