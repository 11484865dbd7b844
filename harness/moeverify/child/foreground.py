"""Serving a child's requests in this very process, under a debugger. A crash or a hang is then the user's to see."""

import json
import os
import pdb
import traceback
from bdb import BdbQuit
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from moeverify.child.blame import is_users_file
from moeverify.child.phases import Phase
from moeverify.child.requests import Reply, Request, answer_to
from moeverify.child.sandbox import Sandbox
from moeverify.outcome import Finding


class Foreground(Sandbox):
    """It must be made before torch is imported, because that fixes which GPUs are visible."""

    def run(self, request: Request[Reply], limits: Mapping[Phase, float] | None = None) -> Reply:
        os.environ.update(self._environment)
        resolve_name("moeverify.child.checking:failure_watchers")[:] = [_debug]
        return request.reply_in(json.loads(answer_to(request.as_text())))


def _debug(finding: Finding, trial: Any) -> None:
    if not finding.status.is_failure:
        return
    print(f"{finding.status}: {finding.message}")
    # The innermost exception that passed through the user's code has the frames that matter.
    error: BaseException | None = finding
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    if any(isinstance(error, BdbQuit) for error in chain):
        return
    for error in reversed(chain):
        if any(is_users_file(frame.filename) for frame in traceback.extract_tb(error.__traceback__)):
            pdb.post_mortem(error.__traceback__)
            return
    if trial is not None and (names := resolve_name("moeverify.child.post_mortem:debugger_names")(trial)):
        print(
            f"In scope: {', '.join(names)}. `p kernel(**arguments)` calls it again, and `debug` in place of `p` steps."
        )
        pdb.run("None", names)
