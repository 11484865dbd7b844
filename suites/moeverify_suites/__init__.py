"""What is run against the harness itself, and the module through which pytest collects the suites.

`specimens` has the faulty and the sound kernels of `selftest`, which `scorecard` sums up. `sensitivity`, `shrinkage`
and `throughput` are programs that measure the harness.
"""
