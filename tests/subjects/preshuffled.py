"""Stage 1 kernels that take their scales as Triton's A8W4 kernels do."""

import moeverify
from moeverify_references import stage1
from moeverify_references.layouts import deinterleave_gate_up, from_cdna4_scales, from_gfx1250_scales


def taking(layout, undo):
    @moeverify.kernel(
        op="stage1", layouts={"w": "gate_up_rows", "w_scale": ["gate_up_rows", layout], "bias": "gate_up_rows"}
    )
    def kernel(a, a_scale, w, w_scale, topk_ids, topk_weights, bias=None):
        assert w_scale.stride(1 if layout == "cdna4" else 2) == 1
        w, w_scale, bias = (deinterleave_gate_up(rows, tile=1) for rows in (w, undo(w_scale), bias))
        return stage1(a, a_scale, w, w_scale, topk_ids, topk_weights, bias=bias).float().bfloat16()

    return kernel


for_cdna4 = taking("cdna4", from_cdna4_scales)
for_gfx1250 = taking("gfx1250", from_gfx1250_scales)
