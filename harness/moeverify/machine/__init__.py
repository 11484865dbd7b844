"""The machine that a run is on: what it has, and how workers share it.

`discovery` asks torch, in a child. `triton_install` and `unseen_gpus` look without importing it, and so can say why it
sees no GPU. `leases` gives each worker a seat at a GPU and a share of its memory.
"""
