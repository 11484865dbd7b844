"""What the hooks inside Triton and torch share, whether a kernel is interpreted, simulated or only compiled.

`observer` holds what they know of the call in progress, and `regions` the memory that a launch may touch. `absent_gpu`
answers a launcher's questions about a GPU that is not there, and `as_if_on_gpu` has its tensors say that they are on
it. `probing` runs the kernels that show whether the hooks work with this Triton.
"""
