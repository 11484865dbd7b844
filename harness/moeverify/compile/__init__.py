"""Building a kernel's launches for an architecture that is not here. Nothing is run on any device.

`planning` chooses the cases, and a worker's `builder` sends each to a child. There `building` calls the user's launcher
on `operands` that have no values, while `stand_in` answers for the missing GPU and `launches` compiles in place of
launching.
"""
