"""Searching a kernel's configs for the fastest one that is right.

`tuner` is the way in. `entrants` makes a `contest` for each shape, which says from its finished `steps` which are still
due. Each step goes into the `journal`, so a tuning can be resumed, and each winner into the `table`.
"""
