"""Where a wrong output is wrong, and which cause fits it. docs/causes.md has the method."""
