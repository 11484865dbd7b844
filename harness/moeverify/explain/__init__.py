"""Where a wrong output is wrong, and which cause fits it. docs/reference/causes.md has the method.

`explain` is the way in. It makes one pass over the output, the `error_map`, from which `places` says where the errors
are. It then tries hypotheses: those of `inputs` and `storing`, which suit any op, and the op's own. `fitting` has the
oracle judge the output by each, and weighs how much of the errors it foretells.
"""
