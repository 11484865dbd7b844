"""Standard output that may be a full disk or a closed pipe. Neither must cost a command its work or its verdict."""

import io
import sys
from typing import Any


class StandardOutput(io.FileIO):
    """After a write has failed, the rest are dropped."""

    failure: OSError | None = None

    @classmethod
    def install(cls) -> "StandardOutput":
        raw, was = cls(sys.stdout.fileno(), "w", closefd=False), sys.stdout
        # A runner's locale may be ASCII, and a kernel's message is not.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), was.encoding, "backslashreplace", line_buffering=True)
        return raw

    def write(self, data: Any, /) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)

    def finish(self) -> OSError | None:
        sys.stdout.flush()
        return self.failure
