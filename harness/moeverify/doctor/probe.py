"""A script that loads the libraries it is given, and says how far it got. It may die, so it writes as it goes."""

import json
import resource
import sys
import traceback
import warnings
from importlib import import_module
from typing import Any


def main(notes: str, modules: list[str]) -> None:
    def note(**facts: object) -> None:
        with open(notes, "a") as file:  # noqa: PTH123
            print(json.dumps(facts), file=file)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for module in modules:
        note(loading=module)
        try:
            import_module(module)
        except Exception as error:
            note(loading=None, **{f"error in {module}": _summary(error)})
    if torch := sys.modules.get("torch"):
        note(loading="torch.cuda", cuda=torch.version.cuda, hip=torch.version.hip)
        note(**_gpu_facts(torch))
    note(loading=None)


def _gpu_facts(torch: Any) -> dict[str, object]:
    """torch gives some of its reasons as warnings, and others only when it is made to start."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            torch.cuda.is_available()
            torch.cuda.device_count()
            torch.cuda.init()
            cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            uuids = [str(getattr(card, "uuid", "gpu")) for card in cards]
            return {"gpu_count": len(uuids), "gpu_uuids": uuids, "built_for": torch.cuda.get_arch_list()}
        except Exception as error:
            return {"gpu_error": " ".join(dict.fromkeys([*(str(it.message) for it in warned), str(error)]))}


def _summary(error: BaseException) -> str:
    """Libraries wrap the loader's message in pages of advice."""
    while earlier := error.__cause__:
        error = earlier
    return "".join(traceback.format_exception_only(error))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
