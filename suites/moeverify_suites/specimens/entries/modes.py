"""The kernels for stage 2's output modes, row orders and layouts, and for its reduce."""

from moeverify.outcome import Cause
from moeverify_suites.specimens.specimen import Specimen

SPECIMENS = [
    Specimen(
        "faulty.torch_modes:stage2_scales_route_out_by_32",
        "stage2",
        "gives MXFP8 route-out one scale for 32 elements, not for 8",
        "scale layout",
        "stage2:T=40,I=32,out_mode=fp8,reduce=0,data=rounding",
        Cause.SCALE_RULE,
    ),
    Specimen(
        "faulty.torch_modes:stage2_scales_route_out_by_round_up",
        "stage2",
        "uses stage 1's scale rule for MXFP8 route-out",
        "rounding and range",
        "stage2:T=40,I=32,out_mode=fp8,reduce=0,data=rounding",
        Cause.SCALE_RULE,
    ),
    Specimen(
        "faulty.torch_modes:stage2_truncates_route_out",
        "stage2",
        "rounds the elements of MXFP8 route-out toward zero",
        "rounding and range",
        "stage2:T=40,I=32,out_mode=fp8,reduce=0,data=rounding",
        Cause.TRUNCATION,
    ),
    Specimen(
        "faulty.torch_modes:stage2_adds_atomically_to_dirty_memory",
        "stage2",
        "does not zero the output in the atomic mode",
        "unwritten output",
        "stage2:out_mode=atomic",
        Cause.UNWRITTEN,
    ),
    Specimen(
        "faulty.torch_modes:stage2_truncates_atomic_sums",
        "stage2",
        "rounds each atomic addition toward zero",
        "rounding and range",
        "stage2:T=19,E=3,I=160,expert_mask=1,out_mode=atomic,sorted_rows=1,data=rounding,sentinel=above,tail=wild,"
        "order=shuffled",
        Cause.TRUNCATION,
    ),
    Specimen(
        "faulty.torch_modes:stage2_takes_sorted_rows_for_routes",
        "stage2",
        "indexes activations that come by sorted row with the route's flat id",
        "routing",
        "stage2:sorted_rows=1",
        Cause.READS_POISON,
    ),
    Specimen(
        "faulty.torch_modes:stage2_reduces_other_ranks_routes",
        "stage2",
        "sums the rows of routes that the expert mask gives to another rank",
        "expert-parallel and invalid ids",
        "stage2:expert_mask=1,routing=dropped,sorted_rows=1,sequence=refill,seed=2",
        Cause.READS_POISON,
    ),
    Specimen(
        "faulty.torch_modes:stage2_swaps_halves_of_scale_tiles",
        "stage2",
        "swaps the two halves of 16 rows in each tile of preshuffled scales",
        "scale layout",
        "stage2:data=normal",
        Cause.WRONG_SCALES,
    ),
    Specimen(
        "faulty.torch_modes:reduce_adds_in_bf16",
        "reduce",
        "adds a token's routes in bf16",
        "accumulation precision",
        "reduce:T=9,E=17,top_k=17,data=rounding",
        Cause.NARROW_ACCUMULATION,
    ),
    Specimen(
        "faulty.torch_modes:reduce_reads_a_scale_for_32",
        "reduce",
        "takes MXFP8 route-out to have a scale for each 32 elements",
        "scale layout",
        "reduce:out_mode=fp8",
        Cause.WRONG_SCALES,
    ),
    Specimen(
        "faulty.torch_modes:reduce_sums_sixteen_slots_at_most",
        "reduce",
        "sums only a token's first sixteen routes",
        "index overflow and launch limits",
        "reduce:T=9,E=17,top_k=17,data=rounding",
        Cause.ROUTES_LOST,
        threshold="E=17",
    ),
    Specimen(
        "sound.torch_modes:stage2_in_every_mode",
        "stage2",
        "PyTorch on the packed layout; every output mode, sorted rows and an expert mask",
    ),
    Specimen(
        "sound.torch_modes:stage2_from_preshuffled_operands",
        "stage2",
        "PyTorch; declares shuffled weights and scales, and tiled activation scales",
    ),
    Specimen(
        "sound.torch_modes:reduce_last_slot_first",
        "reduce",
        "PyTorch; is not told the ids, and adds the last slot first",
    ),
]
