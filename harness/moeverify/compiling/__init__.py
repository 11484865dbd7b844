"""Building a kernel's launches for an architecture that is not here. Nothing is run on any device."""
