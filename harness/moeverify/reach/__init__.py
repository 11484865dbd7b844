"""Which branches of a kernel's own source the cases reach, and further cases for those that they would miss.

`branches` lists a file's branches, and `launchers` and `launches` see which ones a call takes, in Python and in Triton.

To learn cases, a kernel is called on a CPU without running its launches. `reading` turns each condition that it meets
into a `Term`, whose leaves are plain numbers. Calls at other sizes show how the leaves grow, so that `solving` can find
the sizes on either side of the condition. `search` repeats that from each case which meets new conditions.
"""
