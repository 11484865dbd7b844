"""Everything that is stored, as dataclasses. Nothing here imports torch.

A case ends in one `result`, and a `run` is a plan with its results, which `folder` keeps on disk. `run.Run.exit_status`
is the verdict: `judged` says whether a run without failures has shown anything. `stored` reads any of these records
back from JSON. Their fields are the file formats, so a field may be added but never renamed.
"""
