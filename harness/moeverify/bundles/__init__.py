"""A failure or a real call as one file that someone else can replay.

`packing` makes the bundle of a result. Its calls and their allowed values come from `recording`, and `reproduce.py` is
the script in it, which replays them without the harness. `capturing` saves a call of a user's own program, and
`judging` gives the verdict on such tensors, for `moeverify.verify` too.
"""
