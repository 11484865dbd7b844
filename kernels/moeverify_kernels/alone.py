"""Importing one file of a package that cannot be imported whole, as when its compiled parts are missing."""

import builtins
import importlib.util
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


def import_alone(module: str, also: Collection[str] = (), answers: Mapping[str, object] | None = None) -> Any:
    """The module of this name, without running the rest of its package, which must be on the path.

    also: the other modules or subpackages that it really needs, such as those with its Triton helpers.
    answers: what it should find in the rest of the package, by full name, such as {"vllm.envs.VLLM_USE_X": False}.
        A module of another package can be answered for too.

    Anything else that it imports from there is absent. Its top level may call that or derive from it, as it does to
    make a logger. But to test it, or to call it later, raises NotImplementedError with the name that needs an answer.
    Each call runs the files afresh, so keep the result.
    """
    package = _Package(module.partition(".")[0], {module, *also}, answers or {})
    loaded = package.find(module)
    package.is_loading = False
    return loaded


class _Package:
    def __init__(self, name: str, wanted: set[str], answers: Mapping[str, object]) -> None:
        spec = importlib.util.find_spec(name)
        if spec is None or not spec.submodule_search_locations:
            raise ImportError(f"there is no package {name}; install it, or put its unpacked wheel on PYTHONPATH")
        self.name, self.wanted, self.found = name, wanted, dict(answers)
        self.folder = Path(next(iter(spec.submodule_search_locations)))
        self.is_loading = True

    def find(self, name: str) -> object:
        if name not in self.found and any(f"{name}.".startswith(f"{wanted}.") for wanted in self.wanted):
            self._run(name)
        return self.found.get(name, _Absent(self, name))

    def _run(self, name: str) -> None:
        stem = self.folder.joinpath(*name.split(".")[1:])
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if not stem.is_dir() and not path.is_file():
            raise ImportError(f"the {self.name} at {self.folder} has no {name}, so it is probably another version")
        # Under a name of its own, so that the real package can still be imported.
        module = ModuleType(f"alone_{id(self):x}.{name}")
        self.found[name] = sys.modules[module.__name__] = module
        parent = name if stem.is_dir() else name.rpartition(".")[0]
        vars(module).update(
            __file__=str(path), __package__=parent, __builtins__={**vars(builtins), "__import__": self._import}
        )
        if path.is_file():
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, scope: Any = None, local_scope: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> object:
        if level:
            name = importlib.util.resolve_name("." * level + name, scope["__package__"])
        if name.partition(".")[0] != self.name:
            return self.found.get(name) or builtins.__import__(name, scope, local_scope, fromlist)
        imported = self.find(name if fromlist else self.name)
        for submodule in (entry for entry in fromlist or () if entry != "*" and not hasattr(imported, entry)):
            setattr(imported, submodule, self.find(f"{name}.{submodule}"))
        return imported


class _Absent:
    def __init__(self, package: _Package, name: str) -> None:
        self.__package, self.__name = package, name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return self.__package.find(f"{self.__name}.{attribute}")

    def __call__(self, *arguments: object, **keywords: object) -> object:
        if not self.__package.is_loading:
            self.__refuse()
        return self.__package.find(f"{self.__name}()")

    def __bool__(self) -> bool:
        return self.__refuse()

    def __eq__(self, other: object) -> bool:
        """Annotations compare their parts as they are built."""
        return self is other if self.__package.is_loading else self.__refuse()

    __hash__ = object.__hash__

    # For annotations and base classes.

    def __or__(self, other: object) -> object:
        return Any

    __ror__ = __getitem__ = __or__

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self.__name, (), {}),)

    def __refuse(self) -> bool:
        raise NotImplementedError(f"{self.__name} is not loaded: give import_alone an answer for it, or its module")
