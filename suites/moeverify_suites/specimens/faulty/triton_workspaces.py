"""Stage 2 kernels in Triton that keep their workspace from call to call."""

import math
from dataclasses import dataclass

from torch import Tensor

from moeverify_suites.specimens.bases.triton_stages import TritonStage2


@dataclass
class _Workspace:
    grows: bool
    _buffer: Tensor | None = None

    def __call__(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        if self._buffer is None or (self.grows and self._buffer.numel() < math.prod(shape)):
            self._buffer = like.new_empty(shape)
        # The launcher takes the row length from the shape. The kernels see only the address.
        return self._buffer.as_strided(shape, (0,) * len(shape))


stage2_sizes_workspace_on_first_call = TritonStage2(workspace=_Workspace(grows=False))
stage2_frees_workspace_under_graph = TritonStage2(workspace=_Workspace(grows=True))
