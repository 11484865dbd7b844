"""Executes the gfx942, gfx950 and gfx1250 assembly that Triton emits, on the CPU, with numpy.

The way in is `launch.run`, which takes a `Kernel`, a grid, the kernel's arguments and the memory that it may touch.
The package knows nothing of torch, of Triton or of the rest of moeverify.

Many waves run in lockstep, so that one numpy call serves an instruction for all their lanes. Each instruction is
decoded once, by its opcode's entry in `blocks`, into a function of the waves' state. An opcode, operand or modifier
that no entry takes raises `Unsupported`: nothing is guessed or skipped.

In lockstep, with loads that finish at once, code that lacks a wait or a barrier would still compute the right values.
So `scoreboard`, `lds` and `global_memory` track what a real chip would not yet have finished. A value that is read too
early becomes poison, and a *hazard* is recorded that names the source line.
"""
