"""The kernels for gfx950 alone, which the interpreter cannot run."""

from functools import partial

from moeverify.outcome import Cause
from moeverify_suites.specimens.specimen import Specimen

_simulated = partial(Specimen, needs_simulator=True, arch="gfx950")

SPECIMENS = [
    _simulated(
        "faulty.gfx_kernels:reduce_in_gluon_sums_eight_slots",
        "reduce",
        "sums only a token's first eight routes, in Gluon",
        "index overflow and launch limits",
        "reduce:T=9,E=17,top_k=17,data=rounding",
        Cause.ROUTES_LOST,
        threshold="E=9",
    ),
    _simulated(
        "faulty.gfx_kernels:reduce_wraps_a_buffer_offset",
        "reduce",
        "gives a buffer load its whole offset, which the range check drops past 2 GiB",
        "index overflow and launch limits",
        "reduce:T=16,E=8,routing=balanced,data=rounding,layout=far,strided=route_out",
    ),
    _simulated(
        "faulty.gfx_kernels:reduce_reads_lds_without_waiting",
        "reduce",
        "reads LDS without waiting for the asynchronous copy into it",
        "races and streams",
        "reduce:data=exact",
    ),
    _simulated(
        "faulty.gfx_kernels:reduce_truncates_in_assembly",
        "reduce",
        "truncates its sums to bf16, in inline assembly",
        "rounding and range",
        "reduce:data=rounding",
        Cause.TRUNCATION,
    ),
    _simulated("sound.gfx_kernels:reduce_in_gluon_by_buffer_loads", "reduce", "Gluon; moves a buffer's base by rows"),
    _simulated("sound.gfx_kernels:reduce_in_gluon_through_lds", "reduce", "Gluon; copies to LDS asynchronously"),
    _simulated("sound.gfx_kernels:reduce_rounds_in_assembly", "reduce", "Triton; rounds to bf16 in inline assembly"),
]
