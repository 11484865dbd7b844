"""Real models' dimensions, as one rank holds them."""

from collections.abc import Iterator

from moeverify.cases.layers import Layer
from moeverify.ops import op_named, op_names, parse_case

LAYERS = {
    "DeepSeek-V4": Layer(model_dim=7168, inter_dim=512, experts=384, top_k=6),
    "Kimi-K3": Layer(model_dim=3584, inter_dim=512, experts=896, top_k=16, activation="situv2"),
    "GPT-OSS": Layer(model_dim=3072, inter_dim=3072, experts=128, top_k=4, activation="swiglu", bias=True),
}
DECODE_TO_PREFILL = (1, 16, 256, 2048, 8192)


def model_case_ids() -> Iterator[str]:
    """Realistic data throughout, and exact data under skewed routing at both ends of the range."""
    for layer in LAYERS.values():
        for tokens in DECODE_TO_PREFILL:
            yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens), layer.whole_case_id(tokens))
        for tokens in (16, 8192):
            yield from (f"{case_id},routing=skewed" for case_id in layer.case_ids(tokens, data="rounding"))
            yield f"{layer.whole_case_id(tokens, data='exact')},routing=skewed,intermediates=0"
    for case_id in _production_case_ids():
        yield from (case_id, parse_case(case_id).near(data="rounding", routing="skewed").id)


def bench_case_ids() -> Iterator[str]:
    layer = LAYERS["DeepSeek-V4"]
    for tokens in (16, 256, 8192):
        yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens), layer.whole_case_id(tokens))
    yield from _production_case_ids()


def _production_case_ids() -> Iterator[str]:
    return (f"{op}:{shape}" for op in op_names() for shape in op_named(op).production_shapes)
