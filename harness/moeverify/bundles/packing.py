"""Making the bundle of a result, and trying its script."""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moeverify.cases.case import Case
from moeverify.child.requests import KernelRequest
from moeverify.machine.leases import pinning
from moeverify.records.bundle import CAPTURED, RECORDED, SCRIPT, SUPPORT, Manifest, write_bundle
from moeverify.records.result import Result
from moeverify.runner.replay import Replay

# By default, tensors are left out beyond this.
MOST_TENSOR_BYTES = 1 << 26
# The expected values and their bounds take this many times the output's bytes.
_ALLOWED_BYTES_PER_OUTPUT_BYTE = 13
_RECORDING = "moeverify.bundles.recording"
_SUPPORT_PACKAGES = ("moeverify", "moeverify_references")


@dataclass(frozen=True)
class HashInputs(KernelRequest[dict[str, str]]):
    served_by = f"{_RECORDING}:hash_inputs"

    case_id: str
    capture: str | None


@dataclass(frozen=True)
class Record(KernelRequest[list[dict[str, Any]]]):
    """Write the tensors of these cases' calls to `path`. The reply describes the calls."""

    served_by = f"{_RECORDING}:write_recording"

    case_ids: list[str]
    capture: str | None
    path: str


def is_small(case: Case) -> bool:
    cost = case.cost()
    return cost.operand_bytes + _ALLOWED_BYTES_PER_OUTPUT_BYTE * cost.output_bytes <= MOST_TENSOR_BYTES


def pack(path: Path, replay: Replay, result: Result, with_tensors: bool) -> None:
    checker, kernel, machine = replay.checker, replay.kernel, replay.machine
    hashing = HashInputs(kernel.spec, checker.target, result.case, replay.capture)
    manifest = Manifest(
        kernel.spec,
        result.case,
        [case.id for case in replay.after],
        result.arch,
        result.formats,
        result.evidence,
        environment={
            "versions": machine.versions,
            "gpus": sorted({gpu.name for gpu in machine.gpus}),
            "kernel_sha256": kernel.source_hash,
            "target": asdict(checker.target),
        },
        numerics={"accumulate": kernel.accumulate, "extra_roundings": kernel.extra_roundings},
        # A process that died reported none.
        input_hashes=result.input_hashes or checker.run(hashing),
        result=replace(result, repro=None).to_json(),
    )
    files = {SCRIPT: Path(__file__).with_name(SCRIPT).read_bytes(), SUPPORT: _support()}
    if replay.bundle and replay.capture:
        manifest = replace(manifest, capture=replay.bundle.manifest.capture, arch=replay.bundle.manifest.arch)
        files[CAPTURED] = replay.bundle.read(CAPTURED)
    if with_tensors:
        with tempfile.TemporaryDirectory() as folder:
            tensors, case_ids = Path(folder, RECORDED), [*manifest.after, result.case]
            calls = checker.run(Record(kernel.spec, checker.target, case_ids, replay.capture, str(tensors)))
            manifest, files[RECORDED] = replace(manifest, calls=calls), tensors.read_bytes()
    write_bundle(path, manifest, files)


def script_fails(path: Path, on_cpu: bool, seconds: float, should_hang: bool) -> bool:
    """Whether the script of a bundle that was just made shows a failure."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    environment |= pinning(None) if on_cpu else {}
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
        command = [sys.executable, str(Path(folder, SCRIPT))]
        try:
            ended = subprocess.run(command, env=environment, capture_output=True, timeout=seconds, check=False)
        except subprocess.TimeoutExpired:
            return should_hang
    return ended.returncode not in (0, 2)


def _support() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for package in _SUPPORT_PACKAGES:
            spec = find_spec(package)
            assert spec is not None
            assert spec.origin is not None
            folder = Path(spec.origin).parent
            for source in sorted(folder.rglob("*.py")):
                archive.writestr(str(source.relative_to(folder.parent)), source.read_bytes())
    return data.getvalue()
