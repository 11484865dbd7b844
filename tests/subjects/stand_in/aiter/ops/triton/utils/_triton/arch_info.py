from aiter.jit.utils.chip_info import get_gfx_runtime


def get_arch():
    return get_gfx_runtime()
