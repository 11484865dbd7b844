"""A night: every check in turn, judged against the ledger and the last good night."""
