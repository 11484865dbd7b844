"""Real models' dimensions, as one rank holds them."""

from collections.abc import Iterator

from moeverify.cases.layers import Layer

LAYERS = {
    "DeepSeek-V4": Layer(model_dim=7168, inter_dim=512, experts=384, top_k=6),
    "Kimi-K3": Layer(model_dim=3584, inter_dim=512, experts=896, top_k=16, activation="situv2"),
    "GPT-OSS": Layer(model_dim=3072, inter_dim=3072, experts=128, top_k=4, activation="swiglu", bias=True),
}
DECODE_TO_PREFILL = (1, 16, 256, 2048, 8192)
WGRAD_SHAPES = (
    "T=4096,E=8,top_k=2,N=7168,K=2048",
    "T=16384,E=8,top_k=2,N=7168,K=2048",
    "T=4096,E=64,top_k=6,N=2048,K=7168",
)


def model_case_ids() -> Iterator[str]:
    """Realistic data throughout, and exact data under skewed routing at both ends of the range."""
    for layer in LAYERS.values():
        for tokens in DECODE_TO_PREFILL:
            yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens), layer.whole_case_id(tokens))
        for tokens in (16, 8192):
            yield from (f"{case_id},routing=skewed" for case_id in layer.case_ids(tokens, data="rounding"))
            yield f"{layer.whole_case_id(tokens, data='exact')},routing=skewed,intermediates=0"
    for shape in WGRAD_SHAPES:
        yield f"wgrad:{shape}"
        yield f"wgrad:{shape},data=rounding,routing=skewed"


def bench_case_ids() -> Iterator[str]:
    layer = LAYERS["DeepSeek-V4"]
    for tokens in (16, 256, 8192):
        yield from (*layer.case_ids(tokens), *layer.preparing_case_ids(tokens), layer.whole_case_id(tokens))
    yield from (f"wgrad:{shape}" for shape in WGRAD_SHAPES)
