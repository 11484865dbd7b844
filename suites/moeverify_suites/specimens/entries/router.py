"""The routers."""

from moeverify.outcome import Cause
from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "faulty.torch_router:router_keeps_its_maximum",
        "router",
        "does not subtract a token's largest logit",
        "rounding and range",
        "router:T=20,E=8,top_k=2,dtype=fp32,renormalize=1,data=huge",
        Cause.SPECIAL_VALUES,
    ),
    Specimen(
        "faulty.torch_router:router_pads_its_softmax_with_zeros",
        "router",
        "loads logits of zero past the last expert",
        "sentinels and padding",
        "router:T=20,E=160,top_k=6,dtype=fp32,num_groups=8,topk_groups=3,scaling_factor=16",
        Cause.PADDING_SUMMED,
    ),
    Specimen(
        "faulty.torch_router:router_chooses_its_padding",
        "router",
        "ranks padding as zero, which beats negative scores",
        "sentinels and padding",
        "router:T=70,E=3,top_k=2,dtype=fp32,score_after_top_k=1,bias=1,renormalize=1,sequence=configs",
    ),
    Specimen(
        "faulty.torch_router:router_rules_out_ties",
        "router",
        "rules out a winner by its value",
        "routing",
        "router:T=33,E=32,top_k=2,dtype=fp32,data=tied",
    ),
    Specimen(
        "faulty.torch_router:router_scans_512_experts",
        "router",
        "scans only the first 512 experts",
        "routing",
        "router:T=20,E=896,top_k=16,dtype=fp32,scoring=sigmoid,bias=1,renormalize=1,scaling_factor=2.5",
        Cause.ROUTES_LOST,
        threshold="E=513",
    ),
    Specimen(
        "faulty.torch_router:router_rounds_logits_to_bf16",
        "router",
        "rounds the logits to bf16",
        "rounding and range",
        "router:T=33,E=32,top_k=2,dtype=fp32",
        Cause.NARROW_INTERMEDIATE,
    ),
    Specimen(
        "faulty.torch_router:router_biases_its_gates",
        "router",
        "returns the biased scores as gates",
        "gating and epilogue",
        "router:T=33,E=32,top_k=2,dtype=fp32,bias=1",
        Cause.WRONG_BIAS,
    ),
    Specimen(
        "faulty.torch_router:router_ranks_groups_by_their_best",
        "router",
        "ranks a group by one score, even with a bias",
        "routing",
        "router:T=20,E=256,top_k=8,dtype=fp32,scoring=sigmoid,bias=1,num_groups=8,topk_groups=4,renormalize=1,scaling_factor=2.5",
        Cause.WRONG_GROUPS,
        threshold="E=8",
    ),
    Specimen(
        "faulty.torch_router:router_zeroes_the_other_groups",
        "router",
        "sets the other groups' scores to zero",
        "routing",
        "router:T=20,E=256,top_k=8,dtype=fp32,scoring=sigmoid,bias=1,num_groups=8,topk_groups=4,renormalize=1,scaling_factor=2.5,data=negative",
        Cause.WRONG_GROUPS,
        threshold="E=8",
    ),
    Specimen(
        "faulty.torch_router:router_scales_before_renormalizing",
        "router",
        "renormalises its scaling factor away",
        "gating and epilogue",
        "router:T=20,E=256,top_k=8,dtype=fp32,scoring=sigmoid,bias=1,num_groups=8,topk_groups=4,renormalize=1,scaling_factor=2.5",
        Cause.OPTION_IGNORED,
    ),
    Specimen(
        "sound.torch_training:router_lists_its_best_expert_last",
        "router",
        "PyTorch; breaks ties the other way, and has a sigmoid that cancels",
    ),
    Specimen(
        "sound.torch_training:router_works_in_the_logits_dtype",
        "router",
        "PyTorch; chooses by scores that it has rounded, as it declares",
    ),
]
