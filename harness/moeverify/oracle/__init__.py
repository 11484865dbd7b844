"""The oracle: what a correct kernel may return, and whether an output is among it. No tolerance is chosen by hand.

An `Estimate` is an exact value with the interval that holds every permitted result. `summation` makes one for a sum of
products, and `activation` and `requantized` carry it further. An op gives its estimates in the pieces of `expectation`,
and `judge`, the way in, holds an `Output` to them: element by element in `allowed`, and all together in `statistics`.
docs/reference/bounds.md has the derivations.
"""
