"""Faults in Gluon and inline assembly."""

from moeverify_suites.specimens.bases.gfx_reduce import AssemblyReduce, GluonReduce

reduce_in_gluon_sums_eight_slots = GluonReduce("buffer", "sums eight slots")
reduce_wraps_a_buffer_offset = GluonReduce("buffer", "offsets in 32 bits")
reduce_reads_lds_without_waiting = GluonReduce("async", "does not wait")
reduce_truncates_in_assembly = AssemblyReduce("v_lshrrev_b32 $0, 16, $1")
