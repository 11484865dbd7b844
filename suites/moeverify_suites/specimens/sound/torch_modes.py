"""Sound PyTorch kernels for stage 2's output modes, its reduce and its preshuffled operands."""

import moeverify
from moeverify_suites.specimens.bases.torch_modes import TorchModes, TorchReduce
from moeverify_suites.specimens.bases.torch_preshuffled import LAYOUTS, TorchPreshuffled

stage2_in_every_mode = TorchModes()
stage2_from_preshuffled_operands = moeverify.kernel(layouts=LAYOUTS)(TorchPreshuffled())
reduce_last_slot_first = TorchReduce(add=lambda rows: rows.flip(1).cumsum(1)[:, -1])
