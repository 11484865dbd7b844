"""Real models' dimensions, as one rank holds them."""

from collections.abc import Iterator
from contextlib import suppress

from moeverify.cases.layers import Layer
from moeverify.errors import UsageError
from moeverify.ops import op_named, op_names, parse_case

LAYERS = {
    "DeepSeek-V4": Layer(model_dim=7168, inter_dim=512, experts=384, top_k=6),
    "Kimi-K3": Layer(model_dim=3584, inter_dim=512, experts=896, top_k=16, activation="situv2"),
    "GPT-OSS": Layer(model_dim=3072, inter_dim=3072, experts=128, top_k=4, activation="swiglu", bias=True),
}
# Models in the formats that they are served in, each for the kernels that declare its pair.
SERVED = {
    "Qwen3-235B": (Layer(4096, 1536, 128, 8), "bf16", "bf16"),
    "Qwen3-Next": (Layer(2048, 512, 512, 10), "bf16", "bf16"),
    "Mixtral-8x7B": (Layer(4096, 7168, 8, 2), "fp8.tensor", "fp8.tensor"),
    "Llama 4 Maverick": (Layer(5120, 1024, 128, 1), "fp8.row", "fp8.row"),
    "DeepSeek-V3": (Layer(7168, 256, 256, 8), "fp8.1x128", "fp8.128x128"),
    "DeepSeek-V3 in int8": (Layer(7168, 256, 256, 8), "int8.row", "int8.row"),
    "DeepSeek-V3 in MXFP4": (Layer(7168, 256, 256, 8), "mxfp4", "mxfp4"),
    "DeepSeek-V3 in NVFP4": (Layer(7168, 256, 256, 8), "nvfp4", "nvfp4"),
    "GLM-4.5 in MXFP8": (Layer(5120, 384, 160, 8), "mxfp8", "mxfp8"),
    "Kimi-K2 Thinking": (Layer(7168, 256, 384, 8), "bf16", "uint4.1x32"),
    "Qwen3-30B under AWQ": (Layer(2048, 768, 128, 8), "fp16", "uint4.1x128.zp"),
    "GPT-OSS-20B": (Layer(2880, 2880, 32, 4, "swiglu", bias=True), "bf16", "mxfp4"),
}
DECODE_TO_PREFILL = (1, 16, 256, 2048, 8192)
SMALL_BUCKETS = (2, 4, 8, 32, 64, 128)


def model_case_ids() -> Iterator[str]:
    """Realistic data throughout, and exact data under skewed routing at both ends of the range."""
    for layer in LAYERS.values():
        for tokens in DECODE_TO_PREFILL:
            yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens), layer.whole_case_id(tokens))
        for tokens in SMALL_BUCKETS:
            yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens))
        for tokens in (16, 8192):
            yield from (f"{case_id},routing=skewed" for case_id in layer.case_ids(tokens, data="rounding"))
            yield f"{layer.whole_case_id(tokens, data='exact')},routing=skewed,intermediates=0"
    for layer, a_format, w_format in SERVED.values():
        for tokens in (1, 8, 64, 2048):
            for case_id in (*layer.case_ids(tokens), *layer.product_case_ids(tokens), layer.whole_case_id(tokens)):
                with suppress(UsageError):  # The op does not take these formats.
                    yield parse_case(case_id).in_formats(a_format, w_format)[0].id
    for case_id in _production_case_ids():
        yield from (case_id, parse_case(case_id).near(data="rounding", routing="skewed").id)


def bench_case_ids() -> Iterator[str]:
    layer = LAYERS["DeepSeek-V4"]
    for tokens in (16, 256, 8192):
        yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens), layer.whole_case_id(tokens))
    yield from _production_case_ids()


def _production_case_ids() -> Iterator[str]:
    return (f"{op}:{shape}" for op in op_names() for shape in op_named(op).production_shapes)
