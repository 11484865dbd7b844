"""Measuring how a GPU's matrix cores accumulate, so that the bounds need not assume it.

`device` is the way in. In the child, `products` multiplies one tile with Triton, and `experiments` chooses operands
whose product reveals how many bits a sum keeps.
"""
