"""A night: every check in turn, judged against the ledger and the last good night.

`night.run_night` is the way in. For each kernel in the `settings`, the `programme` runs ordinary commands as `steps`.
`faults` sets their failures against the `ledger` and shrinks the new ones, `history` gives the earlier nights, and
`summary` the closing lines.
"""
