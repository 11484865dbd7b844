"""What `pytest --pyargs moeverify_suites` collects. The plugin supplies the cases, and writes the run folder."""

from moeverify.runner.workers import test_kernel

__all__ = ["test_kernel"]
