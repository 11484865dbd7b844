"""Replays the calls in bundle.json on a kernel, and compares each output with the allowed values.

    python reproduce.py [package.module:name | path/to/file.py:name]

Exit status: 0 if every output is right, 1 if the kernel failed, 2 if it could not be tried.
It needs torch, the kernel, and Triton if the kernel does. support.zip is a copy of moeverify. It is used only to
draw tensors that the bundle leaves out, to take and judge a result of several tensors and, without a GPU, to repair
Triton's interpreter or simulate one.

Each call in bundle.json names its arguments and, for each dtype that the output may have, the tensors `low` and `high`
between which every `judged` element must lie. Begin reading at `main` and `replay`.
"""

import ctypes
import importlib
import importlib.util
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).resolve().parent
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"
GUARD = 1 << 14
STORED_DTYPES = {"BOOL": "bool", "U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64"}
STORED_DTYPES |= {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}

Recorded = dict[str, Any]
# Given a call's arguments, a context in which to make it.
Watch = Callable[[dict[str, Any]], AbstractContextManager[None]]
# From a call's number, its arguments and a result of several tensors, what is wrong with that, if anything.
Complaint = Callable[[int, dict[str, Any], Any], str | None]


class Failure(Exception):
    pass


def main() -> int:
    manifest = json.loads((HERE / "bundle.json").read_bytes())
    sys.path.insert(0, str(HERE / "support.zip"))
    try:
        watch = start_on_cpu(manifest["formats"], manifest["evidence"] == "simulated")
        with watch({}):
            kernel = load_kernel(sys.argv[1] if sys.argv[1:] else manifest["kernel"])
        regenerated = cache(lambda: support().regenerate(kernel, manifest, DEVICE == "cuda"))
        if manifest["calls"] is None:
            calls, tensors = regenerated().calls, regenerated().tensors
        else:
            calls, tensors = manifest["calls"], read_safetensors(HERE / "tensors.safetensors")
        if calls:
            check_signature(kernel, calls[0])
    except Exception as error:
        print(f"Cannot try the kernel: {error!r}\nusage: python reproduce.py [path/to/file.py:name]")
        return 2

    def complaint(index: int, arguments: dict[str, Any], returned: Any) -> Any:
        if manifest["capture"]:
            return support().judge_of_capture(kernel, manifest, arguments)(returned)
        return regenerated().judges[index](returned)

    print(f"{manifest['case']} on {DEVICE}")
    try:
        replay(kernel, calls, tensors, watch, complaint)
    except NotImplementedError as error:
        print(f"The kernel refuses this case: {error}")
        return 2
    except Exception as error:
        if getattr(error, "status", None) in ("unsupported", "invalid"):
            print(f"There is no verdict on a CPU: {error}")
            return 2
        print(f"FAILED: {error if isinstance(error, Failure) else traceback.format_exc()}")
        return 1
    print("PASSED")
    return 0


def replay(kernel: Any, calls: list[Recorded], tensors: dict[str, Tensor], watch: Watch, complaint: Complaint) -> None:
    memory, autotuners = HostileMemory(), Autotuners()
    arguments: dict[str, Any] = {}
    # What the call before returned, and a copy of its bytes.
    previous: tuple[Tensor, Tensor] | None = None
    for index, call in enumerate(calls):
        inputs = stage(call, tensors, memory, arguments)
        if call["config"] is not None:
            arguments["config"] = kernel.moeverify["configs"][call["config"]]
        for remark in autotuners.each_config(call["autotune"]):
            print(call["label"] + remark, flush=True)
            if "out" in inputs:
                arguments["out"].copy_(inputs["out"])
            with memory, watch(arguments):
                returned = invoke(kernel, arguments, call["differentiated"])
            returned = arguments["out"].clone() if "out" in inputs else returned
            memory.check_guards()
            for name, original in inputs.items():
                if name != "out" and not torch.equal(as_bytes(arguments[name]), as_bytes(original)):
                    raise Failure(f"it changed its input {name}")
            if not call["has_several_results"]:
                compare(returned, call["allowed"], call["scale_block"], tensors)
            elif wrong := complaint(index, arguments, returned):
                raise Failure(wrong)
            if previous and not torch.equal(as_bytes(previous[0]), previous[1]):
                raise Failure("it overwrote what the call before had returned")
            values = as_list(returned)[0]
            previous = values, as_bytes(values).clone()


def stage(
    call: Recorded, tensors: dict[str, Tensor], memory: "HostileMemory", arguments: dict[str, Any]
) -> dict[str, Tensor]:
    """Update `arguments` for this call. Returns what its tensors hold."""
    memory.poison, inputs = call["poison"], {}
    for name, given in call["arguments"].items():
        if not isinstance(given, dict):
            arguments[name] = tuple(given) if isinstance(given, list) else given
            continue
        inputs[name] = tensors[given["tensor"]].view(getattr(torch, given["dtype"]))
        if not call["same_buffers"]:
            arguments[name] = memory.guarded(name, inputs[name], given["strides"], given["offset"], given["poison"])
        arguments[name].copy_(inputs[name])
    return inputs


def invoke(kernel: Any, arguments: dict[str, Any], differentiated: list[str]) -> Any:
    if differentiated:
        differentiation = importlib.import_module("moeverify.child.differentiation")
        return differentiation.differentiated(lambda given: invoke(kernel, given, []), arguments, differentiated)
    named = inspect.signature(kernel).parameters
    positional = [name for name, parameter in named.items() if parameter.kind is parameter.POSITIONAL_ONLY]
    by_name = {name: value for name, value in arguments.items() if name in named and name not in positional}
    return kernel(*(arguments.get(name, named[name].default) for name in positional), **by_name)


def compare(returned: Any, forms: dict[str, dict[str, str]], block: int, tensors: dict[str, Tensor]) -> None:
    values, *others = as_list(returned)
    scales = others[0] if len(others) == 1 else None  # More are a layer's intermediates.
    if getattr(values, "dtype", None) == torch.uint8 and "float8_e4m3fn" in forms:  # Each row ends with its scales.
        width = tensors[forms["float8_e4m3fn"]["expected"]].shape[-1]
        values, scales = values[..., :width].view(torch.float8_e4m3fn), values[..., width:]
    dtype = str(getattr(values, "dtype", type(values))).removeprefix("torch.")
    if dtype not in forms:
        raise Failure(f"it returned {dtype}, not {' or '.join(forms)}")
    allowed = {name: tensors[key] for name, key in forms[dtype].items()}
    if values.shape != allowed["expected"].shape:
        raise Failure(f"it returned shape {list(values.shape)}, not {list(allowed['expected'].shape)}")

    actual, right = values.double(), torch.ones_like(allowed["judged"])
    if scales is not None:
        is_e8m0 = scales.itemsize == 1
        codes = (scales.view(torch.uint8) if is_e8m0 else scales).repeat_interleave(block, -1)[..., : values.shape[-1]]
        # A code stands for 2**(code - 127), which is made from its bits.
        actual = actual * (((codes.long() + 1023 - 127) << 52).view(torch.float64) if is_e8m0 else codes)
        right = (codes >= allowed["least_scale"]) & (codes <= allowed["most_scale"])
    right &= ((actual >= allowed["low"]) & (actual <= allowed["high"])) | (actual.isnan() & allowed["expected"].isnan())
    wrong = (allowed["judged"] & ~right).nonzero()
    if not len(wrong):
        return

    lines = [f"{len(wrong)} of {int(allowed['judged'].sum())} elements are wrong"]
    for at in map(tuple, wrong[:5].tolist()):
        expected, low, high = (float(allowed[name][at]) for name in ("expected", "low", "high"))
        line = f"  {list(at)}: got {float(actual[at]):.9g}, expected {expected:.9g}, allowed {low:.9g} to {high:.9g}"
        if scales is not None:
            line += f"; scale {codes[at]}, allowed {allowed['least_scale'][at]} to {allowed['most_scale'][at]}"
        lines.append(line)
    raise Failure("\n".join(lines))


class HostileMemory(TorchDispatchMode):
    """Gives tensors that lie in poison between guard bands. Within it, torch.empty and its kin give such tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.poison = 0xFF
        self._guards: list[tuple[str, int, Tensor]] = []

    def guarded(self, name: str, like: Tensor, strides: list[int], offset: int, poison: int) -> Tensor:
        last = offset + sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True))
        size = (last + 1) * like.itemsize if like.numel() else 0
        arena = torch.empty(size + 2 * GUARD, dtype=torch.uint8, device=DEVICE)
        guards = arena[:GUARD], arena[-GUARD:]
        # Rows that are gigabytes apart would take too long to fill between.
        for part in [arena] if size < 1 << 30 else guards:
            part.fill_(poison)
        self._guards += [(name, poison, guard) for guard in guards]
        storage = arena.untyped_storage()[GUARD : GUARD + size]
        return arena.new_empty(0, dtype=like.dtype).set_(storage, offset, like.shape, strides)

    def check_guards(self) -> None:
        for name, poison, guard in self._guards:
            if (guard != poison).any():
                raise Failure(f"it wrote outside {name}")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten":
            return self._custom_op(func, args, kwargs or {})
        name = func.__name__.removeprefix("new_")
        size_before = args[0].untyped_storage().nbytes() if name.startswith("resize_") else None
        result = func(*args, **(kwargs or {}))
        if size_before is not None:  # Growing a tensor is another way to get unwritten memory.
            memory = result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage())
            memory[size_before:] = self._poison_for(result)
        if not name.startswith(("empty", "zeros")) or result.device.type != DEVICE or not result.numel():
            return result
        description = f"a buffer {list(result.shape)} that it allocated"
        guarded = self.guarded(description, result, result.stride(), 0, self._poison_for(result))
        if (flag := resizable_flag()) is not None:
            ctypes.c_bool.from_address(guarded.untyped_storage()._cdata + flag).value = True
        return guarded.zero_() if name.startswith("zeros") else guarded

    def _custom_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        """torch leaves a mode while it handles an op. A whole layer may be one op, so its body runs inside again."""
        select, none = torch._C.DispatchKey.BackendSelect, torch._C.DispatchKey.Undefined
        keys = torch._C.DispatchKeySet(select if func.has_kernel_for_dispatch_key(select) else none)
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            keys = keys | (torch._C._dispatch_keys(tensor) & torch._C._dispatch_keyset_full_after(select))
        with self:
            return func.redispatch(keys, *args, **kwargs)

    def _poison_for(self, tensor: Tensor) -> int:
        """All ones is NaN in every float format but FNUZ."""
        return 0x80 if self.poison == 0xFF and tensor.dtype == torch.float8_e4m3fnuz else self.poison


@cache
def resizable_flag() -> int | None:
    """Where a storage has the flag that lets it be resized, which torch clears in a slice and offers no way to set.

    It is the only one of the first bytes that is 1 in every ordinary storage, and 0 in a slice of each.
    """
    wholes = [torch.UntypedStorage(512) for _ in range(8)]
    slices = [whole[:] for whole in wholes]

    def holds(storages: list[Any], offset: int, value: int) -> bool:
        return all(ctypes.c_uint8.from_address(storage._cdata + offset).value == value for storage in storages)

    found = [offset for offset in range(72) if holds(wholes, offset, 1) and holds(slices, offset, 0)]
    return found[0] if len(found) == 1 else None


class Autotuners:
    """Makes each of Triton's autotuners use its config number `pick`, or with None run all of its trials."""

    def __init__(self) -> None:
        self._pick: int | None = 0
        self._most_configs = 1
        if "triton" in sys.modules:
            autotuner = sys.modules["triton"].runtime.Autotuner
            self._original_run = autotuner.run
            autotuner.run = lambda tuner, *args, **kwargs: self._run(tuner, args, kwargs)

    def each_config(self, autotune: bool) -> Iterator[str]:
        """Make one call for each remark that this yields. The first call shows how many configs there are."""
        self._pick = None if autotune else 0
        yield ""
        while self._pick is not None and self._pick + 1 < self._most_configs:
            self._pick += 1
            yield f", autotuner config {self._pick + 1}"

    def _run(self, tuner: Any, args: Any, kwargs: Any) -> Any:
        configs, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args, strict=False))
        if self._pick is None:
            tuner.do_bench = run_untimed
        else:
            usable = tuner.prune_configs(kwargs)
            self._most_configs = max(self._most_configs, len(usable))
            tuner.configs = [usable[self._pick % len(usable)]]
        try:
            return self._original_run(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs


def run_untimed(trial: Callable[[], object], quantiles: Any) -> list[float]:
    trial()
    return [0.0, 0.0, 0.0]


def start_on_cpu(formats: str, simulate: bool) -> Watch:
    """Without a GPU, Triton kernels are interpreted or simulated. That must be set up before the kernel is imported."""
    if DEVICE == "cpu" and importlib.util.find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "0" if simulate else "1"
        try:
            watch: Watch = support().cpu_watch(formats, simulate)
        except ImportError as error:
            if simulate:
                raise
            print(f"Triton's interpreter is not repaired, so a Triton kernel may fail falsely: {error}")
        else:
            return watch
    return lambda arguments: nullcontext()


def support() -> Any:
    return importlib.import_module("moeverify.bundles.recording")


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


def check_signature(kernel: Any, call: Recorded) -> None:
    """The bundle holds only the arguments that its own kernel named."""
    named = inspect.signature(kernel).parameters
    held = list(call["arguments"]) if call["config"] is None else [*call["arguments"], "config"]
    required = [n for n, p in named.items() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [name for name in required if name not in held]:
        raise TypeError(f"the bundle holds no {', '.join(missing)}. `moeverify repro` can give a kernel those")
    if unused := [name for name in held if name not in named and not (name == "grad" and call["differentiated"])]:
        print(f"This kernel is not given {', '.join(unused)}. If the answer depends on that, it will fail.")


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


def as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def as_bytes(tensor: Tensor) -> Tensor:
    """In logical order. It is a view if the tensor is contiguous."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.contiguous().reshape(-1).view(torch.uint8)


if __name__ == "__main__":
    sys.exit(main())
