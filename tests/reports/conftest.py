"""Runs that are made up, so that a report can be shown anything."""

from dataclasses import replace

import pytest

from moeverify.ops import parse_case
from moeverify.outcome import Accuracy, Status
from moeverify.records.build import Build, Flag
from moeverify.records.folder import RunFolder
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Gpu, Machine
from moeverify.records.merging import merged
from moeverify.records.result import Explanation, HeatMap, Result
from moeverify.records.run import Run
from moeverify.records.timing import Ceilings, Timing


class Maker:
    hostile = (
        '=1+1 </script><img src=x onerror="window.hacked=1"> | [a](//b) ``` {{ 7*7 }} \x1b[2J\x00\u202e\ud800\n# t'
    )

    def __init__(self, folder):
        self.folder = folder

    def result(self, fields, status="passed", share=0.5, time=None, on="sm_90 device", kernel="mine", **more):
        case, (arch, evidence) = parse_case(f"wgrad:{fields}").id, on.split()
        if evidence != "compiled" and status in ("passed", "mismatch"):
            more["accuracy"] = Accuracy(9, int(status != "passed"), share, share / 2, share / 4, 1e-3)
        if time:
            rounds = [[time + step / 100] for step in range(12)]
            flops = parse_case(case).cost().flops
            more["timing"] = Timing(time, flops, "mm", 500, rounds=rounds, useful_bytes=10**4, floor_microseconds=5)
        if Status(status).is_failure:
            more = {"message": "2 of 9 elements are wrong", "repro": f"moeverify repro {case} --kernel 'a b'", **more}
        return Result(case, "wgrad", kernel, arch, arch, evidence, Status(status), **more)

    def explained(self, result, cause, cells=(".3", "..")):
        heat = HeatMap("n", 2, "k", 2, list(cells))
        return replace(result, explanation=Explanation(cause, {cause: "so it seems"}, {"expert": "1"}, [], heat))

    def run(self, results, missing=(), day=1, gpu="card", parameters=("topk_weights", "sorted_token_ids")):
        first = results[0]
        gpus = [Gpu(gpu, first.arch, 1, 132, "0", "0")] * (first.evidence == "device")
        planned = [*(result.case for result in results), *(parse_case(f"wgrad:{fields}").id for fields in missing)]
        kernels = {"wgrad": KernelInfo(first.kernel, list(parameters))}
        started, machine = f"2026-01-{day:02}T00:00:00+00:00", Machine("host", 2, 1, gpus, {"torch": "2"})
        ceilings = Ceilings(600, 1200, 3000)
        return Run("moeverify run", started, None, machine, kernels, planned, results=results, ceilings=ceilings)

    def everything(self):
        """Each kind of evidence, and hostile text wherever a user's can go."""
        text, result = self.hostile, self.result
        device = [result(f"T={tokens}", share=tokens / 100, time=10 + tokens) for tokens in range(1, 41)]
        interpreted = [
            result("T=7,top_k=3", on="gfx950 interpreted", kernel=text, notes=[text]),
            result("T=8", "unsupported", on="gfx950 interpreted", kernel=text, message=text),
            result("T=9", "error", on="gfx950 interpreted", kernel=text, message=text, repro=text),
            *(
                self.explained(result(f"T={tokens}", "mismatch", 1e3, on="gfx950 interpreted", kernel=text), "gates")
                for tokens in (11, 10)
            ),
        ]
        builds = [
            Build("_first", "BLOCK=64", None, False, False, {"v_mfma": 4}, 96, 0, 0, 16384, 65536, 4),
            Build("_first", text, None, False, False, {"v_mfma": 8}, 512, 7, 28, 32768, 65536, 1, [Flag.SPILLS]),
        ]
        compiled = [result(f"T={tokens}", on="gfx942 compiled", builds=builds) for tokens in (1, 2)]
        runs = [self.run(device), self.run(interpreted, missing=["T=12,top_k=4"]), self.run(compiled)]
        return merged([replace(run, command=text, remarks=[text]) for run in runs], text)

    def stored(self, run, name="run"):
        folder = RunFolder(self.folder / name)
        folder.save(run)
        folder.close()
        return folder


@pytest.fixture
def make(tmp_path):
    return Maker(tmp_path)
