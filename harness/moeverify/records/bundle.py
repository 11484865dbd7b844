"""A bundle: a zip file, or the folder that it unpacks to. Opening one runs no code and writes no file."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from moeverify.architectures import architecture
from moeverify.errors import UsageError, missing_file
from moeverify.ops import parse_case
from moeverify.records.stored import Damage, restored, versioned_json, versioned_text

FORMAT_VERSION = 1
MANIFEST, SCRIPT, SUPPORT = "bundle.json", "reproduce.py", "support.zip"
RECORDED, CAPTURED = "tensors.safetensors", "captured.safetensors"

_MOST_MANIFEST_BYTES = 1 << 24
_MOST_COMPRESSED_BYTES = 1 << 26
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
_REMAKE = "Copy it again, or make it anew with `moeverify bundle`"


@dataclass(frozen=True)
class Manifest:
    kernel: str
    # For a capture, a generated case of the same shape, or None if its arguments pose no problem.
    case: str | None
    after: list[str] = field(default_factory=list)
    # What did the arithmetic. None for a capture on a CPU.
    arch: str | None = None
    formats: str | None = None
    evidence: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    # What the kernel declares of its numerics.
    numerics: dict[str, Any] = field(default_factory=dict)
    input_hashes: dict[str, str] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    capture: dict[str, Any] | None = None
    # What the standalone script replays.
    calls: list[dict[str, Any]] | None = None
    # The SHA-256 of each file of tensors.
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @staticmethod
    def open(path: Path) -> "Bundle":
        path = path.parent if path.name == MANIFEST else path
        unread = Bundle(path, Manifest("", None))
        try:
            text = unread._bytes(MANIFEST, _MOST_MANIFEST_BYTES)
            manifest = restored(Manifest, versioned_json(path, text, FORMAT_VERSION))
        except Damage as damage:
            raise unread.damaged(f"in {MANIFEST}, {damage}") from None
        try:
            _check(manifest)
        except UsageError as error:
            raise unread.damaged(f"in {MANIFEST}, {error}") from None
        return Bundle(path, manifest)

    def read(self, name: str) -> bytes:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        data = self._bytes(name, memory // 3)
        if hashlib.sha256(data).hexdigest() != self.manifest.files.get(name):
            raise self.damaged(f"{name} does not have the SHA-256 that {MANIFEST} gives")
        return data

    def check_files(self) -> None:
        for name in (RECORDED, CAPTURED):
            if name in self.manifest.files:
                self.read(name)

    def damaged(self, how: str) -> UsageError:
        return UsageError(f"the bundle {self.path} is damaged: {how}. {_REMAKE}")

    def _bytes(self, name: str, most: int) -> bytes:
        if not self.path.exists():
            raise missing_file("bundle", self.path)
        try:
            data = _from_folder(self.path, name, most) if self.path.is_dir() else _from_zip(self.path, name, most)
        except OSError as error:
            raise UsageError(f"cannot read {error.filename or self.path}: {error.strerror}") from None
        except _ZIP_ERRORS as error:
            raise self.damaged(f"it is not a whole zip file ({error})") from None
        if data is None:
            raise self.damaged(f"it has no {name}")
        if len(data) > most:
            raise UsageError(f"{name} in {self.path} is larger than the limit of {most >> 20} MiB")
        return data


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Replaces `path` in one step."""
    hashes = {name: hashlib.sha256(files[name]).hexdigest() for name in (RECORDED, CAPTURED) if name in files}
    text = versioned_text(asdict(replace(manifest, files=hashes)), FORMAT_VERSION)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(draft, "w") as archive:
            for name, data in {MANIFEST: text.encode(), **files}.items():
                method = zipfile.ZIP_DEFLATED if len(data) <= _MOST_COMPRESSED_BYTES else zipfile.ZIP_STORED
                archive.writestr(name, data, method)
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _from_folder(folder: Path, name: str, most: int) -> bytes | None:
    if not (folder / name).is_file():
        return None
    with (folder / name).open("rb") as file:
        return file.read(min(most + 1, os.fstat(file.fileno()).st_size))


def _from_zip(path: Path, name: str, most: int) -> bytes | None:
    """Zipping an unpacked bundle again often puts its files in a folder."""
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if PurePosixPath(entry.filename).name == name]
        if not entries:
            return None
        with archive.open(min(entries, key=lambda entry: len(entry.filename))) as file:
            return file.read(most + 1)


def _check(manifest: Manifest) -> None:
    if manifest.case is None and manifest.capture is None:
        raise UsageError("there is neither a case nor a capture")
    for case_id in filter(None, (manifest.case, *manifest.after)):
        parse_case(case_id)
    for name in filter(None, (manifest.arch, manifest.formats)):
        architecture(name)
