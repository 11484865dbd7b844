"""The dgrad kernels."""

from moeverify.outcome import Cause
from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "faulty.torch_dgrad:dgrad_transposes_square_weights",
        "dgrad",
        "multiplies by the forward product's transpose of the weights, where the shapes let it",
        "strides and views",
        "dgrad:data=exact",
        Cause.WRONG_ROWS,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_ignores_weight_strides",
        "dgrad",
        "reads weights that are stored as [N, E, K] as if they were contiguous",
        "strides and views",
        "dgrad:T=21,data=rounding,layout=permuted",
        Cause.STRIDES_IGNORED,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_drops_n_tail",
        "dgrad",
        "floors the number of steps of 32 along N",
        "k tail",
        "dgrad:T=13,E=3,N=33,data=rounding",
        Cause.K_TAIL,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_gates_twice",
        "dgrad",
        "gates grad, and then the product too",
        "gating and epilogue",
        "dgrad:data=exact",
        Cause.GATES_TWICE,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_reads_grad_by_token",
        "dgrad",
        "accepts grad_per_route and ignores it",
        "gating and epilogue",
        "dgrad:grad_per_route=1",
        Cause.OPTION_IGNORED,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_truncates_gated_grad",
        "dgrad",
        "truncates the gated grad to its dtype",
        "rounding and range",
        "dgrad:T=256,E=1,top_k=1,N=1100,K=32,data=positive,block_size_m=128",
        Cause.TRUNCATION,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_adds_routes_in_output_dtype",
        "dgrad",
        "adds a token's routes in the output dtype, as atomics would, without declaring it",
        "accumulation precision",
        "dgrad:T=24,E=16,top_k=16,N=32,data=rounding",
        Cause.NARROW_ACCUMULATION,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_sums_unwritten_routes",
        "dgrad",
        "sums the rows of dropped routes, which nothing wrote",
        "unwritten output",
        "dgrad:routing=dropped,data=exact",
        Cause.UNWRITTEN,
    ),
    Specimen(
        "faulty.torch_dgrad:dgrad_sends_dropped_routes_to_expert_0",
        "dgrad",
        "clamps an id of -1 to 0, and keeps its gate",
        "expert-parallel and invalid ids",
        "dgrad:routing=dropped,data=exact",
        Cause.DROPPED_ROUTES_USED,
    ),
    Specimen(
        "sound.torch_dgrad:dgrad_one_accumulator_per_token",
        "dgrad",
        "PyTorch on topk_ids; gates in fp32, and adds every 16 terms to the token's sum; accepts every harsher input",
    ),
    Specimen(
        "sound.torch_dgrad:dgrad_rounds_gate_grad_and_routes",
        "dgrad",
        "PyTorch on the packed layout; rounds the gate, the gated grad and each route; leaves dropped rows unwritten",
    ),
]
