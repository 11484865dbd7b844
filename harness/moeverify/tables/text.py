"""The text of a file, in whichever encoding it was saved."""

import codecs
from pathlib import Path

from moeverify.errors import UsageError

MOST_BYTES = 1 << 24


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive; save it as CSV or plain text")
    # Only titles and comments can hold anything but ASCII, so a legacy code page does no harm.
    return data.decode(encoding_of(data), errors="replace").replace("\ufeff", "").replace("\x1a", "")


def encoding_of(start: bytes) -> str:
    """From a file's first two bytes."""
    marked = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    return marked.get(start[:2]) or {0: "utf-16-be", 1: "utf-16-le"}.get(start[:2].find(0), "utf-8")
