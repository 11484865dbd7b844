"""Real models' numbers of experts and top_k, against the token counts by which tuned tables choose a kernel.

A compiled kernel may have an instance for each, and shows no source from which to learn that.
"""

from collections.abc import Iterator
from itertools import cycle

from moeverify.cases import grids
from moeverify.cases.case import Case

# Those of vLLM's and SGLang's tables.
TOKEN_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
# aiter's go on to these.
LARGE_BUCKETS = (8192, 16_384, 32_768)

# The most experts first, so that they meet the fewest tokens.
EXPERTS_AND_TOP_K = {
    "Kimi-K3": (896, 16),
    "Qwen3-Next": (512, 10),
    "Kimi-K2": (384, 8),
    "DeepSeek-V4": (384, 6),
    "DeepSeek-V3, with its shared expert": (257, 9),
    "DeepSeek-V3": (256, 8),
    "GLM-4.5": (160, 8),
    "DeepSeek-V2": (160, 6),
    "Qwen3": (128, 8),
    "GPT-OSS-120B": (128, 4),
    "OLMoE": (64, 8),
    "DeepSeek-V2-Lite": (64, 6),
    "Qwen1.5-MoE": (60, 4),
    "GPT-OSS-20B": (32, 4),
    "DBRX": (16, 4),
    "Mixtral": (8, 2),
    "Llama 4 Maverick": (128, 1),
    "Llama 4 Scout": (16, 1),
}


def each_once(case_type: type[Case]) -> Iterator[Case]:
    for tokens, routing in zip(cycle(TOKEN_BUCKETS), EXPERTS_AND_TOP_K.values()):
        yield grids.thin(case_type, tokens, *routing)


def every_pair(case_type: type[Case], buckets: tuple[int, ...] = TOKEN_BUCKETS) -> Iterator[Case]:
    return (grids.thin(case_type, tokens, *routing) for routing in EXPERTS_AND_TOP_K.values() for tokens in buckets)
