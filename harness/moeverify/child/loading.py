"""From a kernel's spec to its function, and its configs as the JSON text in which they cross processes."""

import importlib.util
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from moeverify.cases.case import Case, stable_hash
from moeverify.child.differentiation import differentiated
from moeverify.child.exceptions import summary
from moeverify.child.op_inference import left_alone
from moeverify.child.source_watch import loaded_sources
from moeverify.declaration import Declaration
from moeverify.errors import UsageError, did_you_mean, missing_file, unknown
from moeverify.hooks.observer import active_observer
from moeverify.outcome import Finding, Status
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.sources import hash_of_file

BUILT_IN_PACKAGE = "moeverify_kernels"


@dataclass(frozen=True)
class LoadedKernel:
    spec: str
    function: Callable[..., object]
    signature: dict[str, inspect.Parameter]
    declaration: Declaration
    source: str | None
    # The arguments whose gradients a call takes through autograd.
    differentiated: tuple[str, ...] = ()

    @staticmethod
    def of(spec: str, function: Callable[..., object], source: str | None = None) -> "LoadedKernel":
        return LoadedKernel(spec, function, _parameters(spec, function), Declaration.of(function), source)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Those for which it may be given an argument."""
        optional = [name for name, parameter in self.signature.items() if parameter.default is not parameter.empty]
        kept = left_alone(optional, self.signature.keys() - set(optional), self.declaration)
        given = {name: parameter for name, parameter in self.signature.items() if name not in kept}
        return given | (
            {"grad": inspect.Parameter("grad", inspect.Parameter.KEYWORD_ONLY)} if self.differentiated else {}
        )

    def for_case(self, case: Case) -> "LoadedKernel":
        """A layer that does not name `grad` is given its backward pass by autograd."""
        return (
            self
            if not case.differentiated or "grad" in self.parameters
            else replace(self, differentiated=case.differentiated)
        )

    @property
    def takes_out(self) -> bool:
        return "out" in self.parameters

    def info(self) -> KernelInfo:
        declared = self.declaration
        return KernelInfo(
            spec=self.spec,
            parameters=list(self.parameters),
            required=[name for name, parameter in self.parameters.items() if parameter.default is parameter.empty],
            op=declared.op,
            accumulate=declared.accumulate,
            extra_roundings=declared.extra_roundings,
            deterministic=bool(declared.deterministic),
            accepts=list(declared.accepts),
            configs=len(declared.configs),
            has_candidates=bool(declared.candidates),
            layouts={name: list(steps) for name, steps in declared.steps.items()},
            note=str(declared.note),
            has_supports=declared.supports is not None,
            source_hash=self.source and hash_of_file(self.source),
            sources=loaded_sources(),
            operand_formats=[list(pair) for pair in declared.operand_formats],
            pinned=declared.pinned_values,
            conventions={
                name: list(v) if isinstance(v, tuple) else v for name, v in declared.conventions.departures.items()
            },
            has_prepare=declared.prepare is not None,
            left_alone=[name for name in self.signature if name not in self.parameters],
        )

    def under(self, config: object) -> "LoadedKernel":
        """The same kernel, as if it declared only this config."""
        return replace(self, declaration=replace(self.declaration, configs=(config,)))

    def __call__(self, arguments: dict[str, Any]) -> object:
        try:
            names = self.differentiated
            returned = differentiated(self._forward, arguments, names) if names else self._forward(arguments)
        except tuple(self.declaration.refuses_with) as error:
            # What a launch raises is the device code's fault, or the compiler's.
            if isinstance(error, Finding) or ((observer := active_observer()) and observer.raised):
                raise
            raise Finding(Status.UNSUPPORTED, f"refused with {summary(error)}") from None
        return arguments["out"] if self.takes_out else returned

    def _forward(self, arguments: dict[str, Any]) -> object:
        positional = {n: p for n, p in self.signature.items() if p.kind is p.POSITIONAL_ONLY}
        by_name = {name: value for name, value in arguments.items() if name not in positional}
        return self.function(*(arguments.get(name, p.default) for name, p in positional.items()), **by_name)


@cache
def home_of(spec: str) -> Path | None:
    """The folder from which a kernel's imports start. A built-in kernel has none."""
    location = spec.rpartition(":")[0]
    if not location.endswith(".py"):
        return Path.cwd() if location else None
    home = Path(location).expanduser().resolve().parent
    while (home / "__init__.py").exists():
        home = home.parent
    return home


@cache
def load_kernel(spec: str) -> LoadedKernel:
    """With its home on the path. A spec that names nothing is a UsageError, and what an import raises is passed on."""
    location, _, name = spec.rpartition(":")
    if location:
        found: Any = (
            _import_file(Path(location), home_of(spec)) if location.endswith(".py") else _import_module(location)
        )
    else:
        if name.endswith(".py") or "." in name:
            raise UsageError(f"{spec!r} names no function; write {spec}:name")
        found = import_module(BUILT_IN_PACKAGE)
        if name not in found.__all__:
            error = unknown("built-in kernel", name, found.__all__)
            raise UsageError(f"{error}. Name your own as package.module:name or path/to/file.py:name")
    source = getattr(found, "__file__", None)
    for part in name.split("."):
        if not hasattr(found, part):
            functions = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise unknown(f"kernel in {location}:", part, functions)
        found = getattr(found, part)
    return LoadedKernel.of(spec, found, source)


def _parameters(spec: str, function: Any) -> dict[str, inspect.Parameter]:
    if hasattr(function, "arg_names") and hasattr(function, "warmup"):
        raise UsageError(f"{spec} is a Triton device function; name the Python function that launches it")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise UsageError(f"{spec} is not a function whose signature can be read; wrap it in one") from None
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = {name: parameter for name, parameter in signature.parameters.items() if parameter.kind not in variadic}
    if not parameters:
        advice = f". Try {spec}.forward" if hasattr(function, "forward") else ". Call it from a function that does"
        raise UsageError(f"{spec} has no named parameters, and a kernel gets its arguments by name{advice}")
    return parameters


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither the name of a module nor a path that ends in .py")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            parent, dot, missing = error.name.rpartition(".")
            siblings = pkgutil.iter_modules(getattr(sys.modules.get(parent), "__path__", []) if parent else None)
            guess = did_you_mean(missing, [module.name for module in siblings], prefix=parent + dot)
            place = f"for {sys.executable}, or in {Path.cwd()}"
            raise UsageError(f"there is no module {error.name!r} {place}.{guess}") from None
        raise


def _import_file(given: Path, home: Path | None) -> ModuleType:
    path = given.expanduser().resolve()
    if not path.is_file():
        raise missing_file("kernel file", given)
    if home and home != path.parent:  # Part of a package, whose relative imports must work.
        module = import_module(".".join(path.relative_to(home).with_suffix("").parts).removesuffix(".__init__"))
        if Path(module.__file__ or "").resolve() != path:
            raise UsageError(f"{given} is {module.__name__}, but that name leads to {module.__file__} already")
        return module
    # Under its own name, a file such as random.py would clash with a module that is loaded already.
    name = f"moeverify_kernel_{stable_hash(str(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def config_text(config: object) -> str:
    return json.dumps(config, sort_keys=True, allow_nan=False)


def declared_configs(kernel: LoadedKernel) -> dict[str, object]:
    """By their texts. One that JSON cannot hold goes by its place in the list."""
    found = {}
    for index, config in enumerate(kernel.declaration.configs):
        try:
            found[config_text(config)] = config
        except (TypeError, ValueError):
            found[config_text(f"configs[{index}]")] = config
    return found


def candidates_for(kernel: LoadedKernel, case: Case) -> list[str]:
    offered = kernel.declaration.candidates
    if not offered:
        return list(declared_configs(kernel))
    texts = []
    for config in offered(case) if callable(offered) else offered:
        try:
            texts.append(config_text(config))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{kernel.spec} offers the candidate {config!r}, which JSON cannot hold: {error}"
            ) from None
    return list(dict.fromkeys(texts))


def configured(kernel: LoadedKernel, text: str | None) -> LoadedKernel:
    """A candidate reaches the kernel as it will come back from a table, with lists for tuples."""
    return kernel if text is None else kernel.under(declared_configs(kernel).get(text, json.loads(text)))
