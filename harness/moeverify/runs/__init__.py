"""From a request to a plan, and from a plan through pytest to a run folder."""
