"""A case is a value whose readable id decides its inputs, with the same bytes on any device, for ever.

Begin with `case`: the fields that all ops share, and the id. Each field has a `Domain` that says which values it may
take and which are worth trying, so `grids` and `strategies` can make the suites of any op. `draws` gives the random
numbers behind the tensors. It alone imports torch, which planning and listing do without.
"""
