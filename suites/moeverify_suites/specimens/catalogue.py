"""Every specimen, from the `SPECIMENS` of each module in `entries`. Importing this loads neither torch nor triton."""

import pkgutil
from importlib import import_module

from moeverify_suites.specimens import entries
from moeverify_suites.specimens.specimen import Specimen

_EVERY: list[Specimen] = [
    specimen
    for module in pkgutil.iter_modules(entries.__path__)
    for specimen in import_module(f"{entries.__name__}.{module.name}").SPECIMENS
]
FAULTY = [specimen for specimen in _EVERY if specimen.fault_class]
SOUND = [specimen for specimen in _EVERY if not specimen.fault_class]
