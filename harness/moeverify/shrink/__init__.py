"""From a failing case to the smallest that fails in the same way, and to the fields that matter.

`shrink` is the way in. `search` proposes smaller cases, `trials` says whether each fails in the same way, and
`relevance` then changes one field at a time.
"""
