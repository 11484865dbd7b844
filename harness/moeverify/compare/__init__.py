"""What changed between two runs, for `moeverify compare`, for a night and for a report.

`changes.compared` is the way in. `pairing` says which result answers to which, `speed` which times may be compared, and
`environment` how the runs' circumstances differ. A night stores what it found, so that record is `records.comparison`.
"""
