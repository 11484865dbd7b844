from dataclasses import dataclass

from torch import Tensor


@dataclass
class ExptData:
    hist: Tensor
    token_offs_raw: Tensor
    token_offs_pad: Tensor
    block_pid_map: Tensor


@dataclass
class RoutingData:
    block_m: int
    gate_scal: Tensor
    expt_hist: Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: ExptData | None = None

    def n_blocks(self, n_rows, block_m):
        """The most that so many rows can fill: one row for all experts but one, and the rest for that one."""
        lone = min(n_rows, self.n_expts_tot - 1)
        return lone + -(-(n_rows - lone) // block_m)
