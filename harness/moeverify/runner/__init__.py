"""From what a user asked for, through pytest's workers, to a run folder.

A `selection` becomes one plan in `planning`. The command line hands it to pytest in `scheduling`; `under_pytest` and
`own_tests` are for a pytest that the user started. Either way, the `workers` give each case to a `checker`, the one way
in which a case reaches a child, and `recording` stores the results. `replay` checks one case alone.
"""
