"""The process in which a kernel runs. It may crash or hang, and that costs one case.

The worker's side is `sandbox`: it sends one of the typed `requests`, watches the `phases` against a `deadline`, and
gets one typed reply or, through `blame`, a cause of death. `fork_server` replaces a dead child in milliseconds, and
`importer` imports torch for all the fork servers of a command. None of these import torch in the worker.

The child's side begins with `checking`. It gets the kernel from `loading`, and runs the case's entry in `sequences`.
Each call is a step of a `trial`: `staging` places the arguments in hostile memory, `allocator` does the same for what
the kernel allocates, and the oracle judges the output. `post_mortem` has a wrong one explained.
"""
