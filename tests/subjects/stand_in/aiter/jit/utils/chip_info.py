import os


def get_gfx_runtime():
    return os.environ.get("STAND_IN_ARCH", "gfx950")
