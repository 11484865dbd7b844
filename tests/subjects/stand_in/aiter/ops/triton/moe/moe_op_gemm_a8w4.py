import torch
from aiter.ops.triton.utils._triton.arch_info import get_arch

from moeverify_references import E2M1, E4M3FN, dequantize, quantize


def moe_gemm_a8w4(
    x,
    w,
    x_scales,
    w_scales,
    *,
    routing_data,
    bias=None,
    gather_indx=None,
    scatter_indx=None,
    gammas=None,
    apply_swiglu=False,
    alpha=1.0,
    limit=1.0,
    swiglu_add_residual=True,
    unpadded_N=None,
    out_mx_quant=False,
):
    assert x.dtype == torch.float8_e4m3fn
    assert x.stride(-1) == w.stride(-2) == 1
    assert bias is None or bias.stride(-1) == 1
    if get_arch() == "gfx1250":
        assert x_scales.stride(-1) == w_scales.stride(-2) == 1
        assert (x_scales.is_contiguous(), x_scales.data_ptr() % 32) == (True, 0)
    count = len(x if gather_indx is None else gather_indx)
    y = torch.full((count, w.shape[-1] // (1 + apply_swiglu)), torch.nan, device=x.device)
    for expert, rows in _blocks(routing_data, count):
        sources = rows if gather_indx is None else gather_indx[rows] // routing_data.n_expts_act
        z = dequantize(x.view(torch.uint8)[sources], x_scales[sources], E4M3FN)
        z = z @ dequantize(w[expert].T, w_scales[expert].T, E2M1).T + (0 if bias is None else bias[expert])
        z = z[:, :unpadded_N]
        if apply_swiglu:
            bound = torch.inf if limit is None else limit
            g, u = z[:, 0::2].clamp(max=bound), z[:, 1::2].clamp(-bound, bound)
            z = g * torch.sigmoid(alpha * g) * (u + swiglu_add_residual)
        y[rows, : z.shape[1]] = (z if gammas is None else z * gammas[rows, None]).float()
    if out_mx_quant:
        codes, scales = quantize(y, E4M3FN)
        return codes.view(torch.float8_e4m3fn), scales
    if scatter_indx is not None:
        y = y.bfloat16()[scatter_indx.view(-1, routing_data.n_expts_act)].float().sum(1)
    return y.bfloat16()


def _blocks(routing, count):
    data, size = routing.expt_data, routing.block_m
    assert all(array.dtype == torch.int32 for array in vars(data).values())
    assert len(data.block_pid_map) == routing.n_blocks(count, size)
    used = int(data.token_offs_pad[-1])
    assert (data.block_pid_map[used:] == -1).all()
    for entry in data.block_pid_map[:used].tolist():
        block, expert = divmod(entry, 1 << 16)
        rows = torch.arange(block * size, min((block + 1) * size, int(data.hist[expert])), device=data.hist.device)
        yield expert, data.token_offs_raw[expert] + rows
