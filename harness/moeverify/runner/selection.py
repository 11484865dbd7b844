"""Which cases a user asked for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from moeverify.aiter.shapes import read_shapes
from moeverify.cases.case import Case, stable_hash
from moeverify.cases.layers import Shapes
from moeverify.errors import UsageError
from moeverify.ops import case_type, parse_case
from moeverify.project.regressions import Regressions, read_regressions, regression_path
from moeverify.records.kernel_info import KernelInfo
from moeverify.suites import DEFAULT_SUITE, LEARNING_SUITES, suite_cases, suite_for
from moeverify.suites.tile_configs import read_tile_configs


@dataclass(frozen=True)
class Selection:
    """With cases or a table and no suite, only those run."""

    ops: Sequence[str] = ()
    suites: Sequence[str] = ()
    case_ids: Sequence[str] = ()
    shapes: Sequence[Path] = ()
    shard: str | None = None
    saved: Regressions | None = None

    def with_saved(self, path: Path | None) -> "Selection":
        """The regression file joins any suite or table. It joins single cases only if it was named too."""
        regression_path(None)  # A mistake in the settings is an error whether or not this run needs them.
        is_only_cases = self.case_ids and not (self.suites or self.shapes)
        return self if is_only_cases and path is None else replace(self, saved=read_regressions(path))

    @property
    def remarks(self) -> list[str]:
        remarks = [remark for table in self.tables.values() for remark in table.remarks]
        if self.saved and self.saved.cases:
            remarks.append(f"The cases saved in {self.saved.path} are included.")
        return remarks

    @property
    def is_chosen(self) -> bool:
        """False if it is left to the default suite."""
        return bool(self.suites or self.case_ids or self.shapes)

    @property
    def suite_names(self) -> Sequence[str]:
        return self.suites if self.is_chosen else [DEFAULT_SUITE]

    @property
    def learns(self) -> bool:
        """Whether it includes the cases that a kernel's source calls for."""
        return any(name in LEARNING_SUITES for name in self.suite_names)

    def check(self) -> None:
        """Find every mistake that can be found without starting a process."""
        for op in self.ops:
            case_type(op)
        for case in self.named_cases():
            if self.ops and case.op not in self.ops:
                raise UsageError(f"{case} is not a case of --op {' or '.join(self.ops)}")
        self.shard_numbers()
        _ = self.tables

    def named_cases(self) -> list[Case]:
        return [parse_case(case_id) for case_id in self.case_ids]

    @cached_property
    def tables(self) -> dict[Path, Shapes]:
        return {
            path: (read_tile_configs if path.suffix.lower() == ".json" else read_shapes)(path) for path in self.shapes
        }

    def rows(self, path: Path, kernels: Mapping[str, KernelInfo | None]) -> list[Case]:
        """A table's cases, in the formats that their kernel takes, each launched in a way that it can be told."""
        cases = [(case, kernels[case.op]) for case in self.tables[path].cases if case.op in kernels]
        taken = [kernel.launchable(case) if kernel else case for case, kernel in cases if _takes(kernel, case)]
        if cases and not taken:
            formats = dict.fromkeys(" with ".join(case.formats) for case, _ in cases)
            raise UsageError(f"{path} has no row in formats that the kernel takes. It has {', '.join(formats)}")
        return taken

    def implied_ops(self) -> list[str]:
        """The ops that were named, or those of the cases if nothing else is to run."""
        if self.ops or self.suites:
            return list(dict.fromkeys(self.ops))
        rows = (case for table in self.tables.values() for case in table.cases)
        return list(dict.fromkeys(case.op for case in [*self.named_cases(), *rows]))

    def cases(self, kernels: Mapping[str, KernelInfo | None]) -> list[Case]:
        """A suite's cases are fitted to each op's kernel. A case that the user named is never changed."""
        saved = self.saved.cases if self.saved else []
        chosen = [case for case in [*saved, *self.named_cases()] if case.op in kernels]
        chosen += [case for path in self.tables for case in self.rows(path, kernels)]
        for name in self.suite_names:
            for op, kernel in kernels.items():
                chosen += suite_cases(name, op) if kernel is None else suite_for(name, op, kernel)
        return self.in_shard(list(dict.fromkeys(chosen)))

    def in_shard(self, cases: Sequence[Case]) -> list[Case]:
        index, count = self.shard_numbers()
        return [case for case in cases if stable_hash(case.id) % count == index - 1]

    def shard_numbers(self) -> tuple[int, int]:
        parts = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", self.shard or "1/1")
        if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
            raise UsageError(f"--shard must be I/N with I from 1 to N, such as 2/4, not {self.shard!r}")
        return int(parts[1]), int(parts[2])


def _takes(kernel: KernelInfo | None, case: Case) -> bool:
    return kernel is None or kernel.load_failure is not None or kernel.takes_formats(case)
