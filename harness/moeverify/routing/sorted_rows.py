"""The routes in the order in which a kernel walks them, whichever form's arrays say so."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor

from moeverify.cases.case import Case
from moeverify.memory import as_bits
from moeverify.outcome import Cause
from moeverify.routing import RoutingForm, forms_named
from moeverify.routing.routes import Routes

PADDING, MALFORMED = -1, -2


@dataclass(frozen=True)
class Misrouting:
    """A typical fault, as the flat ids of the routes that a kernel which has it sums, and the expert of each."""

    cause: Cause
    words: str
    routes: Tensor
    experts: Tensor
    # Those among them whose gate is taken to be 1.
    ungated: Tensor | None = None


@dataclass(frozen=True)
class SortedRows(ABC):
    """A form's subclass gives `build` and `read`. One without blocks has a `block` of 1."""

    # For each sorted row, those beyond the total too: its flat route id, PADDING or MALFORMED.
    routes: Tensor
    block_experts: Tensor
    total: int
    block: int

    @classmethod
    @abstractmethod
    def build(cls, case: Case, routes: Routes, parameters: Collection[str]) -> dict[str, Tensor]:
        """All the form's arguments, as hostile as its contract allows for a kernel with these parameters."""

    @classmethod
    @abstractmethod
    def read(cls, arguments: Mapping[str, Any], case: Case, routes: Routes | None) -> Self | None:
        """None if the arguments do not tell the order. `routes` is None if they are all that is known of it."""

    def misroutings(self, case: Case) -> Iterator[Misrouting]:
        return iter(())

    @property
    def experts(self) -> Tensor:
        """The expert of each row that has a block."""
        return self.block_experts.repeat_interleave(self.block)[: len(self.routes)]

    @property
    def height(self) -> int:
        """Of a tensor that has a row for each row of every block."""
        return len(self.block_experts) * self.block

    @property
    def is_padding(self) -> Tensor:
        """Which rows lie below the total, and hold no route."""
        return (self.routes == PADDING) & (torch.arange(len(self.routes), device=self.routes.device) < self.total)

    @property
    def leading_axes(self) -> tuple[int, ...]:
        """The shape of those rows, as a kernel sees them."""
        return (self.height,)

    def row_of_route(self, count: int) -> Tensor:
        """-1 for a route that is in no block below the total."""
        rows = (self.routes[: self.total] >= 0).nonzero().flatten()
        return rows.new_full((count,), -1).index_put_((self.routes[rows],), rows)

    def sort(self, rows: Tensor, top_k: int, fill: int) -> Tensor:
        """From [T, 1 or top_k, C], a row for each sorted row. The elements of the padding have the bits of `fill`."""
        place = self.row_of_route(len(rows) * top_k)
        routes = (place >= 0).nonzero().flatten()
        result = as_bits(rows).new_full((self.height, rows.shape[-1]), fill)
        result[place[routes]] = as_bits(rows)[routes // top_k, routes % rows.shape[1]]
        return torch.unflatten(result.view(rows.dtype), 0, self.leading_axes)

    def unsort(self, rows: Tensor, count: int) -> Tensor:
        """From a row for each sorted row, one for each of so many routes. A route that has none gets zeros."""
        place = self.row_of_route(count)
        return as_bits(rows)[place].masked_fill_(place[:, None] < 0, 0).view(rows.dtype)


def rows_type(form: RoutingForm) -> type[SortedRows]:
    found: type[SortedRows] = resolve_name(form.rows_type)
    return found


def read_sorted_rows(arguments: Mapping[str, Any], case: Case, routes: Routes | None) -> SortedRows | None:
    found = (rows_type(form).read(arguments, case, routes) for form in forms_named(arguments))
    return next(filter(None, found), None)


def sorted_rows_for(parameters: Collection[str], case: Case, routes: Routes) -> SortedRows | None:
    """In the form that a kernel with these parameters is given."""
    built = (rows_type(form).build(case, routes, parameters) for form in forms_named(parameters))
    return read_sorted_rows(next(built, {}), case, routes)
