"""How long a child may stay in one phase, allowing for the builds that a library makes when it is first used.

Such a build takes minutes, in compilers that the child starts. Meanwhile other workers' children sleep until it ends.
Neither is a hang, so that time does not count. A subprocess that spins for ever looks the same, so there is a cap.
"""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, time

import psutil

# Builds may take this many times the limit, on top of it.
BUILD_ALLOWANCE = 10

_SECONDS_BETWEEN_LOOKS = 0.25
# Of one core. A process that polls for a lock or for work uses less.
_BUSY_SHARE = 0.1
# Triton runs brief compilers all through a run. They must not keep every sleeping kernel alive.
_SECONDS_BEFORE_TELLING = 1.0
_SECONDS_OF_NEWS = 1.5


class Deadline:
    """Without `builds`, every second counts."""

    def __init__(self, limit: float, builds: "BuildWatch | None" = None) -> None:
        self.limit, self._builds = limit, builds
        self._began = self._looked = monotonic()
        self.build_seconds = 0.0

    @property
    def elapsed(self) -> float:
        return monotonic() - self._began

    @property
    def own_seconds(self) -> float:
        return self.elapsed - self.build_seconds

    def has_passed(self) -> bool:
        """Ask often: this is also what looks for builds."""
        now = monotonic()
        if self._builds and (seconds := now - self._looked) >= _SECONDS_BETWEEN_LOOKS:
            self._looked = now
            if self._builds.held_it_up(seconds):
                self.build_seconds += seconds
        return self.elapsed - min(self.build_seconds, BUILD_ALLOWANCE * self.limit) > self.limit


@dataclass(frozen=True)
class _Usage:
    cpu_seconds: float
    # On a crowded machine a busy process gets little CPU, but it is always ready to run.
    is_runnable: bool

    def is_busy_since(self, earlier: "_Usage", seconds: float) -> bool:
        has_worked = self.cpu_seconds - earlier.cpu_seconds > _BUSY_SHARE * seconds
        return has_worked or (self.is_runnable and earlier.is_runnable)


class BuildWatch:
    """Watches one child through one phase."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._earlier: tuple[_Usage, _Usage] | None = None
        self._built_for = 0.0

    def held_it_up(self, seconds: float) -> bool:
        """Whether it spent the `seconds` since the last look on a build, its own or another child's."""
        try:
            own, subprocesses = _usage(psutil.Process(self._pid))
        except psutil.Error:
            return False
        earlier, self._earlier = self._earlier, (own, subprocesses)
        if earlier is None:
            return False
        if not subprocesses.is_busy_since(earlier[1], seconds):
            return not own.is_busy_since(earlier[0], seconds) and _another_is_building()
        self._built_for += seconds
        if self._built_for >= _SECONDS_BEFORE_TELLING:
            _tell_of_build()
        return True


def _usage(child: psutil.Process) -> tuple[_Usage, _Usage]:
    """Its own, and that of all its descendants. One that has ended is in its parent's figures."""
    own = child.cpu_times()
    cpu_seconds, is_runnable = own.children_user + own.children_system, False
    for descendant in child.children(recursive=True):
        with suppress(psutil.Error):
            times = descendant.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            is_runnable |= descendant.status() == psutil.STATUS_RUNNING
    return _Usage(own.user + own.system, child.status() == psutil.STATUS_RUNNING), _Usage(cpu_seconds, is_runnable)


def _news() -> Path:
    """Its time is that of the latest build. Separate runs share it, as they share a library's cache."""
    return lock_folder() / f"building-{os.getuid()}"


def _tell_of_build() -> None:
    with suppress(OSError):
        # Anybody may write to that folder, so a link there is not followed.
        descriptor = os.open(_news(), os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
        try:
            os.utime(descriptor)
        finally:
            os.close(descriptor)


def _another_is_building() -> bool:
    try:
        return abs(time() - _news().lstat().st_mtime) < _SECONDS_OF_NEWS
    except OSError:
        return False


def lock_folder() -> Path:
    """Where the runs of one machine mark their builds, and their seats at a GPU."""
    folder = Path(os.environ.get("MOEVERIFY_LOCK_DIR") or Path(tempfile.gettempdir(), "moeverify-locks"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # Other users' runs share these GPUs.
    return folder
