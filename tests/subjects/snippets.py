"""Running a few lines of assembly in the simulator, from registers that a test chooses."""

from dataclasses import dataclass

import numpy as np
import torch

from moeverify.hooks.regions import Region
from moeverify.simulator.assembly import Program
from moeverify.simulator.blocks import Blocks
from moeverify.simulator.chips import CHIPS
from moeverify.simulator.global_memory import GlobalMemory
from moeverify.simulator.lds import Lds
from moeverify.simulator.outcome import Outcome
from moeverify.simulator.scheduler import run_batch
from moeverify.simulator.waves import Waves


@dataclass
class Ended:
    """The state in which the waves ended, if they all ended together."""

    waves: Waves

    def v(self, register):
        """As uint32 [wave, lane]. Accumulators follow from 256."""
        return self.waves.full(self.waves.vector[register])

    def s(self, register):
        """As uint32 [wave]."""
        return self.waves.full(self.waves.scalar[register])[:, 0]

    @property
    def scc(self):
        return self.waves.full(self.waves.scc)[:, 0]

    def lds(self):
        """The bytes that the first wave would read next. One that it may not read yet is poison, with a hazard."""
        at = np.arange(self.waves.lds.size)
        return self.waves.lds.read(self.waves, at, np.zeros_like(at), 1).tobytes()

    @property
    def hazards(self):
        return list(self.waves.outcome.hazards)

    @property
    def counters(self):
        return self.waves.outcome.counters


def execute(arch, code, v=None, s=None, scc=False, memory=(), groups=1, per_group=1, lds=0, scratch=0):
    """`v` maps a register to what broadcasts to [wave, lane], and `s` to [wave]. `memory` holds tensors or regions.

    `lds` is a size, or the bytes that each workgroup finds there. `scratch` is a size, or an array of [lane, byte].
    """
    chip, total = CHIPS[arch], groups * per_group
    regions = [Region.of_storage(one, f"tensor {n}") if torch.is_tensor(one) else one for n, one in enumerate(memory)]
    lds_size = lds if isinstance(lds, int) else len(lds)
    program = Program(f"{code}\ns_endpgm", chip)
    memory = GlobalMemory(regions, Outcome(), swaps_words=program.swaps_words)
    waves = Waves(chip, 0, groups, per_group, memory, Lds(groups, per_group, lds_size))
    if not isinstance(lds, int):
        contents = np.tile(np.frombuffer(lds, np.uint8), (groups, 1))
        waves.lds.write(waves, np.zeros(groups, np.int64), np.arange(groups) * per_group, contents)
        waves.lds.pass_barrier(np.ones(groups, np.bool_), is_everyone=True)
    private = np.full((chip.lanes, scratch), 255, np.uint8) if isinstance(scratch, int) else scratch
    waves.scratch = np.tile(private, (total, 1, 1))
    waves.scc = np.array(scc, np.bool_).reshape(-1, 1)
    for register, words in (v or {}).items():
        waves.vector[register] = np.atleast_2d(np.asarray(words).astype(np.uint32))
    for register, words in (s or {}).items():
        waves.scalar[register] = np.asarray(words).astype(np.uint32).reshape(-1, 1)
    with np.errstate(all="ignore"):
        for _ in run_batch(Blocks(program), waves):
            pass
    return Ended(waves)
