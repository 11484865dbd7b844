"""Calling a kernel only to read the conditions that it meets. Its Triton launches are read, and not run."""

import os
import re
from pathlib import Path
from typing import Any

from moeverify.child.allocator import HostileAllocator
from moeverify.child.blame import is_users_file
from moeverify.child.checking import new_trial
from moeverify.child.exceptions import finding_for_exception, summary
from moeverify.child.following import launch_reader
from moeverify.child.kernel_state import state_of
from moeverify.child.phases import Phase, users_code
from moeverify.child.requests import Probed, ReadConditions
from moeverify.child.source_watch import loaded_sources
from moeverify.child.trial import Setting
from moeverify.hooks.observer import Observer, observing
from moeverify.memory import Poison
from moeverify.outcome import NEEDS_GPU, Finding, Status
from moeverify.reach.launchers import reading_conditions
from moeverify.reach.reading import Conditions


def read_conditions(request: ReadConditions) -> Probed:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Or each size would be compiled, and no line of it would run.
    trial = new_trial(request.spec, request.case_id, request.target)
    try:
        staged = trial.stage(trial.draw(), Poison.NAN)
    except Finding as refusal:
        return Probed(refusal=refusal.message)
    found, observer, refusals, lacks_gpu = Conditions(), Observer(is_dry=True), [], False

    def read(*launch: Any) -> None:
        (reader := launch_reader(observer, found)).launch(*launch)
        refusals.append(reader.false_assertion)

    observer.on_launch = read
    try:
        # What a launch would have written is then the same every time.
        allocator = HostileAllocator(trial.device, Poison.NAN, observer, [])
        with (
            users_code(Phase.CALLING),
            state_of(request.spec),
            observing(observer),
            allocator,
            reading_conditions(found, is_users_file),
        ):
            trial.invoke(staged, Setting(0, 0))
    except Exception as error:
        finding = finding_for_exception(error, interpreted=True)
        lacks_gpu = NEEDS_GPU in finding.message
        # A limit that a kernel states is not searched past, even if it has not declared how it refuses.
        if not lacks_gpu and (finding.status is Status.UNSUPPORTED or type(error) in (AssertionError, ValueError)):
            refusals.append(re.sub(r"(?<![\w:])[0-9]+", "#", summary(error)))
    tests, divisions = (
        {place: term.as_text() for place, term in each.items()} for each in (found.tests, found.divisions)
    )
    has_binary = any(".so" in Path(source.path).suffixes for source in loaded_sources())
    is_hidden = lacks_gpu or found.has_gaps or ((has_binary or observer.has_custom_op) and not observer.launches)
    return Probed(tests, divisions, next(filter(None, refusals), ""), shows_source=not is_hidden)
