"""Timing kernels beside each other and PyTorch, once they have passed.

Begin with `benchmark`, which says who meets on which case. In a worker, `timer` asks the child for a race. There
`racing` makes each kernel one of the `contenders`, and `sampling` times them in interleaved rounds, so that a drifting
clock touches all alike. Only `stopwatch` touches the GPU. The statistics are in `records.rounds`.
"""
