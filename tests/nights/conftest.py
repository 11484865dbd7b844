"""Runs that are written and not run, so that a test can say exactly what each found."""

import random
from dataclasses import replace

import pytest

from moeverify.ops import parse_case
from moeverify.outcome import Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Gpu, Machine
from moeverify.records.result import Explanation, HeatMap, Result
from moeverify.records.rounds import typical
from moeverify.records.run import Run
from moeverify.records.timing import Timing


class Made:
    def __init__(self):
        self._noise = random.Random(0)

    def machine(self, name="card", compute_units=132, torch="2.11"):
        gpus = [Gpu(name, "sm_90", 1 << 36, compute_units, "id", "0")]
        return Machine("host", 8, 1 << 36, gpus, {"torch": torch, "triton": "3.8"})

    def case(self, tokens):
        return parse_case(f"wgrad:T={tokens}").id

    def result(self, tokens, status="passed", *causes, **fields):
        plain = Result(self.case(tokens), "wgrad", "mine", "sm_90", "sm_90", "device", Status(status))
        if causes:
            cause, fits = causes[0] if len(causes) == 1 else None, dict.fromkeys(causes, "so it seems")
            fields["explanation"] = Explanation(cause, fits, {}, [], HeatMap("n", 1, "k", 1, ["1"]))
        return replace(plain, **fields)

    def timed(self, tokens, microseconds, pytorch=300, rounds=30, noise=0.005, method="graph", **fields):
        def sampled(time):
            return [[time * self._noise.gauss(1, noise)] * 5 for _ in range(rounds)]

        own, beside = sampled(microseconds), sampled(pytorch)
        timing = Timing(typical(own), 1000, "a product", typical(beside), [], True, own, beside, method, "graph")
        return self.result(tokens, timing=timing, **fields)

    def run(self, *results, drawn=(), machine=None, commit="abc"):
        kernels = {result.op: KernelInfo(f"k.py:{result.kernel}") for result in [*results, *drawn]}
        planned, when = [result.case for result in results], "2026-01-01T00:00:00+00:00"
        machine = machine or self.machine()
        return Run("moeverify run", when, commit, machine, kernels, planned, [], when, [*results, *drawn])


@pytest.fixture
def made():
    return Made()
