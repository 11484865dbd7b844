"""Lets `python harness ...` work in a checkout with nothing installed. It is not shipped."""

import sys
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).resolve().parents[1] / root) for root in ("references", "kernels", "suites")]

from moeverify.cli import main  # noqa: E402

main()
