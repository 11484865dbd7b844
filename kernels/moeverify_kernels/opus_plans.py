"""The closed catalogue of aiter's Opus A8W4 kernels, free of torch and Triton. A name selects one plan."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache
from types import MappingProxyType

OUT_MODES = ("atomic", "bf16", "fp8")
NOT_OPUS = "Where a case has a plan, moeverify's own Triton kernels ran under it, not aiter's Opus binaries."

_MX_BLOCK = 32
# Stage 1 addresses its tensors with 32-bit byte offsets.
_STAGE1_MOST_BYTES = (1 << 32) - 1
_STAGE1_PREFIX = "opus_moe1_afp8_wfp4_bf16_"
_STAGE2_PREFIX = "opus_moe2_afp8_wfp4_"
_STAGE2_SORTED_PREFIX = "opus_moe2_layout_afp8_wfp4_"

_STAGE1_NAME = re.compile(
    rf"{_STAGE1_PREFIX}t(?P<block_m>\d+)x(?P<block_n>\d+)_(?P<schedule>pair_kw(?P<kw>\d+)_m\d+|gs_qgb\d+)"
    r"(?:_(?!fp8$)(?P<flags>\w+?))??(?:_fp8)?",
    re.ASCII,
)
_STAGE2_NAME = re.compile(
    rf"opus_moe2_(?:layout_)?afp8_wfp4_(?P<out_mode>{'|'.join(OUT_MODES)})"
    r"_t(?P<block_m>\d+)x(?P<block_n>\d+)x(?P<block_k>\d+)_sbm(?P<sort_block_m>\d+)"
    r"(?:_(?P<flags>\w+?))??(?:_rbn(?P<reduce_width>\d+))?",
    re.ASCII,
)

_STAGE1_INSTANCES = {
    1000: "t16x384_pair_kw4_m2",
    1001: "t16x384_pair_kw4_m4",
    1002: "t32x384_pair_kw4_m3",
    1003: "t32x384_pair_kw7_m2",
    1004: "t32x384_pair_kw7_m3",
    1005: "t32x384_pair_kw4_m1",
    1007: "t32x384_gs_qgb6_stream",
    1008: "t32x256_gs_qgb4",
    1009: "t64x256_gs_qgb2",
    1010: "t64x256_gs_qgb4",
    1011: "t128x256_gs_qgb2",
    1013: "t64x384_gs_qgb3_stream",
    1014: "t32x384_gs_qgb6_stream_k8",
    1015: "t64x384_gs_qgb3_stream_k8",
    1016: "t32x384_gs_qgb6_stream_k8_bt128",
    1017: "t64x384_gs_qgb3_aff64",
    1018: "t64x384_gs_qgb3_aff192",
    1019: "t64x384_gs_qgb3_aff32_p2",
    1020: "t64x384_gs_qgb3_aff192_mmajor",
    1021: "t64x384_gs_qgb3_aff64_k1lead",
    1022: "t16x384_pair_kw7_m1_stream",
}
_STAGE2_INSTANCES = {
    2000: "atomic_t16x64x256_sbm16_cache_b3_ws2",
    2001: "fp8_t32x256x256_sbm32_occ4_rbn2240",
    2002: "fp8_t32x256x256_sbm32_occ5_rbn2304",
    2003: "fp8_t64x256x256_sbm64_rbn3072",
    2004: "fp8_t64x256x256_sbm64_bt128_rbn3584",
    2005: "atomic_t32x128x256_sbm32_occ1_cache_b3_ws2",
    2006: "fp8_t64x256x256_sbm64_cache_b3_rbn3072",
    2007: "bf16_t32x256x256_sbm32_small",
    2008: "atomic_t16x128x256_sbm16_cache_b3_ws2",
    2009: "atomic_t16x256x256_sbm16_cache_b3_ws2",
    2010: "fp8_t64x256x256_sbm128_rbn3072",
    2011: "atomic_t16x128x256_sbm16_cache_b3_ws2_bt256",
    2012: "atomic_t32x128x256_sbm32_occ1_cache_b2_ws2",
    2013: "fp8_t64x256x256_sbm64_rbn3584",
    2014: "fp8_t64x256x256_sbm128_rbn3584",
    2015: "fp8_t64x256x256_sbm64_bt128_rbn3072",
    2016: "fp8_t64x256x256_sbm128_bt128_rbn3584",
    2017: "fp8_t64x256x256_sbm128_bt128_rbn3072",
    2018: "atomic_t32x128x256_sbm32_occ1_cache_b3_ws2_ring4",
}
# The one route-out instance whose name does not give the width of its reduce.
_UNNAMED_REDUCE_WIDTHS = {2007: 7168}


@dataclass(frozen=True)
class Stage1Plan:
    """Its output is MXFP8, although its name says bf16."""

    name: str
    kernel_id: int
    block_m: int
    block_n: int
    # The model dimension and the unpadded inter dimension must be multiples of these.
    model_dim_step: int
    inter_dim_step: int

    @property
    def sort_block_m(self) -> int:
        return self.block_m

    def objections(
        self, model_dim: int, inter_dim: int, inter_dim_pad: int = 0, experts: int = 1, tokens: int = 1, top_k: int = 1
    ) -> list[str]:
        """Why these dimensions are illegal: empty if they are legal."""
        sizes = {
            "the weights": experts * inter_dim * model_dim,
            "the activations": tokens * model_dim,
            "the output": tokens * top_k * inter_dim,
        }
        return [
            *_unless_multiple("model_dim", model_dim, self.model_dim_step),
            *_inter_dim_objections(inter_dim, inter_dim_pad, self.inter_dim_step, least=self.inter_dim_step),
            *(
                f"{what} must take less than 4 GiB, not {size / (1 << 30):.1f}"
                for what, size in sizes.items()
                if size > _STAGE1_MOST_BYTES
            ),
        ]


@dataclass(frozen=True)
class Stage2Plan:
    name: str
    kernel_id: int
    out_mode: str
    block_m: int
    block_n: int
    block_k: int
    sort_block_m: int
    # None in the atomic mode, which has no reduce.
    reduce_width: int | None
    # Whether the activations come by sorted row, and not as [T, top_k, I].
    sorted_rows: bool

    def objections(self, model_dim: int, inter_dim: int, inter_dim_pad: int = 0) -> list[str]:
        """Why these dimensions are illegal: empty if they are legal."""
        return [
            *_unless_multiple("model_dim", model_dim, self.block_n),
            *_inter_dim_objections(inter_dim, inter_dim_pad, self.block_k // 2, least=self.block_k),
        ]


OpusPlan = Stage1Plan | Stage2Plan


def opus_plan(name: str) -> OpusPlan:
    """The plan that a complete name selects, in any of its spellings."""
    if name in PLANS_BY_NAME:
        return PLANS_BY_NAME[name]
    raise ValueError(f"unknown Opus kernel {name!r}. {_hint(name)}")


def stage1_plan(name: str) -> Stage1Plan:
    if isinstance(plan := opus_plan(name), Stage1Plan):
        return plan
    raise ValueError(f"{name} is a kernel of stage 2, not of stage 1")


def stage2_plan(name: str) -> Stage2Plan:
    if isinstance(plan := opus_plan(name), Stage2Plan):
        return plan
    raise ValueError(f"{name} is a kernel of stage 1, not of stage 2")


@lru_cache(maxsize=256)  # A table repeats a wrong name in many rows.
def _hint(name: str) -> str:
    return _contradiction(name) or f"The nearest is {_most_alike(name, list(PLANS_BY_NAME))!r}"


def _contradiction(name: str) -> str | None:
    """For a well-formed name, what sets it apart from the instance that shares most of its parts."""
    for pattern in (_STAGE1_NAME, _STAGE2_NAME):
        if given := pattern.fullmatch(name):
            known = [match for match in map(pattern.fullmatch, PLANS_BY_NAME) if match]
            fewest = min(len(_differences(given, match)) for match in known)
            closest = {match.string: match for match in known if len(_differences(given, match)) == fewest}
            nearest = _most_alike(name, list(closest))
            return f"The nearest is {nearest!r}, which has {'; '.join(_differences(given, closest[nearest]))}"
    return None


def _differences(given: re.Match[str], known: re.Match[str]) -> list[str]:
    return [
        f"{part} {value or 'none'}, not {given[part] or 'none'}"
        for part, value in known.groupdict().items()
        if value != given[part] and part != "kw"  # The schedule includes it.
    ]


def _most_alike(name: str, known: list[str]) -> str:
    # The comparison takes quadratic time, so an absurdly long name is cut.
    return get_close_matches(name[:100].lower(), known, n=1, cutoff=0)[0]


def _unless_multiple(what: str, size: int, step: int) -> Iterator[str]:
    if size < 1 or size % step:
        yield f"{what} must be a positive multiple of {step}, not {size}"


def _inter_dim_objections(inter_dim: int, pad: int, step: int, least: int) -> Iterator[str]:
    what, used = "inter_dim less its padding" if pad else "inter_dim", inter_dim - pad
    if pad < 0:
        yield f"inter_dim_pad must not be negative, as {pad} is"
    elif used < least:
        yield f"{what} must be at least {least}, not {used}"
    elif used % step:
        yield from _unless_multiple(what, used, step)
    else:
        yield from _unless_multiple("inter_dim", inter_dim, _MX_BLOCK)


def _parsed_stage1(kernel_id: int, name: str) -> Stage1Plan:
    parts = _STAGE1_NAME.fullmatch(name)
    assert parts is not None
    block_n = int(parts["block_n"])
    return Stage1Plan(
        name,
        kernel_id,
        int(parts["block_m"]),
        block_n,
        model_dim_step=256 * int(parts["kw"] or 1),
        inter_dim_step=_MX_BLOCK if parts["kw"] else block_n // 2,
    )


def _parsed_stage2(kernel_id: int, name: str) -> Stage2Plan:
    parts = _STAGE2_NAME.fullmatch(name)
    assert parts is not None
    return Stage2Plan(
        name,
        kernel_id,
        parts["out_mode"],
        int(parts["block_m"]),
        int(parts["block_n"]),
        int(parts["block_k"]),
        int(parts["sort_block_m"]),
        reduce_width=int(parts["reduce_width"]) if parts["reduce_width"] else _UNNAMED_REDUCE_WIDTHS.get(kernel_id),
        sorted_rows=False,
    )


def _spellings() -> Iterator[tuple[str, OpusPlan]]:
    for first in STAGE1_PLANS:
        yield first.name, first
        yield f"{first.name}_fp8", first
    for second in STAGE2_PLANS:
        yield second.name, second
        by_row = replace(second, name=second.name.replace(_STAGE2_PREFIX, _STAGE2_SORTED_PREFIX), sorted_rows=True)
        yield by_row.name, by_row


STAGE1_PLANS = tuple(_parsed_stage1(kid, _STAGE1_PREFIX + rest) for kid, rest in _STAGE1_INSTANCES.items())
STAGE2_PLANS = tuple(_parsed_stage2(kid, _STAGE2_PREFIX + rest) for kid, rest in _STAGE2_INSTANCES.items())
PLANS_BY_NAME: Mapping[str, OpusPlan] = MappingProxyType(dict(_spellings()))
