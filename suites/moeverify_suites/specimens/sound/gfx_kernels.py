"""Sound kernels in Gluon and inline assembly."""

from moeverify_suites.specimens.bases.gfx_reduce import AssemblyReduce, GluonReduce

reduce_in_gluon_by_buffer_loads = GluonReduce("buffer")
reduce_in_gluon_through_lds = GluonReduce("async")
reduce_rounds_in_assembly = AssemblyReduce()
