"""Replays the calls in bundle.json on a kernel, and compares each output with the allowed values.

    python reproduce.py [package.module:name | path/to/file.py:name]

Exit status: 0 if every output is right, 1 if the kernel failed, 2 if it could not be tried.
It needs torch, the kernel, and Triton if the kernel does. support.zip is a copy of moeverify. It is used only to
draw tensors that the bundle leaves out and, without a GPU, to repair Triton's interpreter.
"""

import importlib
import importlib.util
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

HERE = Path(__file__).resolve().parent
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"
GUARD = 1 << 14
STORED_DTYPES = {"BOOL": "bool", "U8": "uint8", "I16": "int16", "I32": "int32", "I64": "int64"}
STORED_DTYPES |= {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


class Failure(Exception):
    pass


def read_safetensors(path: Path) -> dict[str, Tensor]:
    data = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    start = 8 + int(data[:8].view(torch.int64))
    tensors = {}
    for name, entry in json.loads(bytes(data[8:start].tolist())).items():
        first, end = (start + offset for offset in entry["data_offsets"])
        tensor = torch.empty(entry["shape"], dtype=getattr(torch, STORED_DTYPES[entry["dtype"]]))
        as_bytes(tensor).copy_(data[first:end])
        tensors[name] = tensor.to(DEVICE)
    return tensors


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def load_kernel(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    sys.path.insert(0, str(Path(location).resolve().parent if location.endswith(".py") else Path.cwd()))
    if location.endswith(".py"):
        found: Any = importlib.util.spec_from_file_location("kernel_under_test", location)
        sys.modules[found.name] = module = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    else:
        module = importlib.import_module(location or "moeverify_kernels")
    for part in name.split("."):
        module = getattr(module, part)
    return module


class Poisoned(TorchDispatchMode):
    """Gives tensors that lie in poison, and makes torch.empty and its kin give such tensors too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.byte = 0xFF
        self.guards: list[tuple[str, int, Tensor]] = []

    def tensor(self, name: str, like: Tensor, strides: list[int], offset: int, byte: int) -> Tensor:
        last = offset + sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True))
        size = (last + 1) * like.itemsize * bool(like.numel())
        arena = torch.empty(size + 2 * GUARD, dtype=torch.uint8, device=DEVICE)
        for part in (arena,) if size < 1 << 30 else (arena[:GUARD], arena[-GUARD:]):
            part.fill_(byte)
        self.guards += [(name, byte, arena[:GUARD]), (name, byte, arena[-GUARD:])]
        storage = arena.untyped_storage()[GUARD : GUARD + size]
        return arena.new_empty(0, dtype=like.dtype).set_(storage, offset, like.shape, strides)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__.removeprefix("new_")
        if not name.startswith(("empty", "zeros")) or result.device.type != DEVICE or not result.numel():
            return result
        byte = 0x80 if self.byte == 0xFF and result.dtype == torch.float8_e4m3fnuz else self.byte
        guarded = self.tensor(f"a buffer {list(result.shape)} that it allocated", result, result.stride(), 0, byte)
        return guarded.zero_() if name.startswith("zeros") else guarded


class Tuning:
    """Makes each autotuner use config number `pick`, or with None run all of its trials."""

    def __init__(self) -> None:
        self.pick: int | None = 0
        self.choices = 1
        if "triton" in sys.modules:
            autotuner, tuning = sys.modules["triton"].runtime.Autotuner, self
            original = autotuner.run

            def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
                configs, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args, strict=False))
                if tuning.pick is None:
                    tuner.do_bench = lambda trial, quantiles: (trial(), [0.0] * 3)[1]
                else:
                    usable = tuner.prune_configs(kwargs)
                    tuning.choices, tuner.configs = (
                        max(tuning.choices, len(usable)),
                        [usable[tuning.pick % len(usable)]],
                    )
                try:
                    return original(tuner, *args, **kwargs)
                finally:
                    tuner.configs = configs

            autotuner.run = run


def compare(returned: Any, forms: dict[str, dict[str, str]], tensors: dict[str, Tensor]) -> None:
    values, *others = returned if isinstance(returned, tuple | list) else [returned]
    scales = others[0] if len(others) == 1 else None  # More are a layer's intermediates.
    if getattr(values, "dtype", None) == torch.uint8 and "float8_e4m3fn" in forms:  # Each row ends with its scales.
        shape = tensors[forms["float8_e4m3fn"]["expected"]].shape
        codes, scales = values.reshape(*shape[:2], shape[2] * 9 // 8).split(shape[2], dim=-1)
        values = codes.view(torch.float8_e4m3fn)
    dtype = str(getattr(values, "dtype", type(values))).removeprefix("torch.")
    if dtype not in forms:
        raise Failure(f"it returned {dtype}, not {' or '.join(forms)}")
    allowed = {name: tensors[key] for name, key in forms[dtype].items()}
    if values.shape != allowed["expected"].shape:
        raise Failure(f"it returned shape {list(values.shape)}, not {list(allowed['expected'].shape)}")
    actual, right = values.double(), torch.ones_like(allowed["judged"])
    if scales is not None:
        codes = scales.view(torch.uint8).repeat_interleave(values.shape[-1] // scales.shape[-1], dim=-1)
        actual = actual * ((codes.long() + 1023 - 127) << 52).view(torch.float64)
        right = (codes >= allowed["least_scale"]) & (codes <= allowed["most_scale"])
    right &= ((actual >= allowed["low"]) & (actual <= allowed["high"])) | (actual.isnan() & allowed["expected"].isnan())
    wrong = (allowed["judged"] & ~right).nonzero()
    lines = [f"{len(wrong)} of {int(allowed['judged'].sum())} elements are wrong"]
    for at in map(tuple, wrong[:5].tolist()):
        expected, low, high = (float(allowed[name][at]) for name in ("expected", "low", "high"))
        line = f"  {list(at)}: got {float(actual[at]):.9g}, expected {expected:.9g}, allowed {low:.9g} to {high:.9g}"
        if scales is not None:
            line += f"; scale code {codes[at]}, allowed {allowed['least_scale'][at]} to {allowed['most_scale'][at]}"
        lines.append(line)
    if len(wrong):
        raise Failure("\n".join(lines))


def replay(kernel: Any, calls: list[dict[str, Any]], tensors: dict[str, Tensor], watch: Callable[..., Any]) -> None:
    memory, tuning, named = Poisoned(), Tuning(), inspect.signature(kernel).parameters
    arguments: dict[str, Any] = {}
    earlier: list[tuple[Tensor, Tensor]] = []
    for call in calls:
        inputs = {}
        for name, given in call["arguments"].items():
            if not isinstance(given, dict):
                arguments[name] = tuple(given) if isinstance(given, list) else given
                continue
            inputs[name] = tensors[given["tensor"]].view(getattr(torch, given["dtype"]))
            if not call["same_buffers"]:
                arguments[name] = memory.tensor(name, inputs[name], given["strides"], given["offset"], given["poison"])
            arguments[name].copy_(inputs[name])
        if call["config"] is not None:
            arguments["config"] = kernel.moeverify["configs"][call["config"]]
        by_position = [arguments.get(name, p.default) for name, p in named.items() if p.kind is p.POSITIONAL_ONLY]
        by_name = {n: v for n, v in arguments.items() if n in named and named[n].kind is not named[n].POSITIONAL_ONLY}
        memory.byte, pick = call["poison"], 0
        while pick < (1 if call["autotune"] else tuning.choices):
            tuning.pick, pick = None if call["autotune"] else pick, pick + 1
            print(f"{call['label']}{f', autotuner config {pick}' * (pick > 1)}", flush=True)
            with memory, watch(arguments):
                returned = kernel(*by_position, **by_name)
            for name, byte, guard in memory.guards:
                if (guard != byte).any():
                    raise Failure(f"it wrote outside {name}")
            for name, original in inputs.items():
                if not torch.equal(as_bytes(arguments[name].contiguous()), as_bytes(original)):
                    raise Failure(f"it changed its input {name}")
            compare(returned, call["allowed"], tensors)
            if any(not torch.equal(as_bytes(output.contiguous()), kept) for output, kept in earlier):
                raise Failure("it overwrote what the call before had returned")
            values = returned[0] if isinstance(returned, tuple | list) else returned
            earlier = [(values, as_bytes(values.contiguous()).clone())]


def check_signature(kernel: Any, call: dict[str, Any]) -> None:
    """The bundle holds only the arguments that its own kernel named."""
    named = inspect.signature(kernel).parameters
    held = [*call["arguments"], *["config"] * (call["config"] is not None)]
    required = [n for n, p in named.items() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [name for name in required if name not in held]:
        raise TypeError(f"the bundle holds no {', '.join(missing)}. `moeverify repro` can give a kernel those")
    if unused := [name for name in held if name not in named]:
        print(f"This kernel is not given {', '.join(unused)}. If the answer depends on that, it will fail.")


def support() -> Any:
    return importlib.import_module("moeverify.bundles.recording")


def main() -> int:
    manifest = json.loads((HERE / "bundle.json").read_bytes())
    watch: Callable[..., Any] = lambda arguments: nullcontext()  # noqa: E731
    sys.path.insert(0, str(HERE / "support.zip"))
    try:
        if DEVICE == "cpu" and importlib.util.find_spec("triton"):
            os.environ["TRITON_INTERPRET"] = "1"
            try:
                watch = support().interpreter_watch(manifest["formats"])
            except ImportError as error:
                print(f"Triton's interpreter is not repaired, so a Triton kernel may fail falsely: {error}")
        kernel = load_kernel(sys.argv[1] if sys.argv[1:] else manifest["kernel"])
        if manifest["calls"] is None:
            calls, tensors = support().regenerate(kernel, manifest, DEVICE == "cuda")
        else:
            calls, tensors = manifest["calls"], read_safetensors(HERE / "tensors.safetensors")
        for call in calls[:1]:
            check_signature(kernel, call)
    except Exception as error:
        print(f"Cannot try the kernel: {error!r}\nusage: python reproduce.py [path/to/file.py:name]")
        return 2
    print(f"{manifest['case']} on {DEVICE}")
    try:
        replay(kernel, calls, tensors, watch)
    except NotImplementedError as error:
        print(f"The kernel refuses this case: {error}")
        return 2
    except Exception as error:
        print(f"FAILED: {error if isinstance(error, Failure) else traceback.format_exc()}")
        return 1
    print("PASSED")
    return 0


if __name__ == "__main__":
    sys.exit(main())
