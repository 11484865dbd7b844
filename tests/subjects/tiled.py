"""A sound wgrad whose tile is set by the environment, so that two runs can differ in their work alone."""

import os

from moeverify_suites.specimens.bases.triton_wgrad import TritonWgrad

wgrad = TritonWgrad({"ROWS": 32, "BLOCK_N": int(os.environ["TILE"]), "BLOCK_K": 64})
