"""Which experts each token goes to, and the forms in which kernels are told so.

`routes` draws the routing itself: `topk_ids` and `topk_weights`, which any kernel may name. A kernel that names the
arguments of a `RoutingForm` gets that form too. The form is plain data, so that cases can be planned without torch. Its
`rows_type` is the `SortedRows` that builds its arrays, reads them back and lists its typical faults. `blocked` and
`grouped` have the forms that ship, and `given` checks the routing that a caller made. docs/development.md says how to
add a form.
"""

from collections.abc import Collection
from dataclasses import dataclass

from moeverify.cases.case import Case, Role


@dataclass(frozen=True, kw_only=True)
class RoutingForm:
    name: str
    # The subclass of SortedRows, as "module:name".
    rows_type: str
    arguments: tuple[str, ...]
    # The one of them that holds the gates.
    gates: str | None = None
    # Those that depend on `block_size_m`, if not all.
    blocked: tuple[str, ...] | None = None
    # Whether a kernel gets its row operands with one row for each sorted row, and returns rows in that order.
    sorts_rows: bool = False
    # If so, the arguments by which it can find the operands' rows, or place the result's, for itself.
    gathers_by: tuple[str, ...] = ()
    scatters_by: str | None = None
    # If a kernel can tell padding from rows only by this argument, it is given zeros there unless it names it.
    counts_by: str | None = None
    # Whether blocks of its sorted rows may share scales.
    takes_tiled_scales: bool = True
    # The largest top_k that it can hold.
    most_slots: int | None = None
    # Those of the SORTED_FIELDS that its contract leaves no room to vary.
    fixed_fields: tuple[str, ...] = ()

    @property
    def unblocked_arguments(self) -> tuple[str, ...]:
        return tuple(name for name in self.arguments if not self.is_blocked([name]))

    def is_blocked(self, parameters: Collection[str]) -> bool:
        return self.blocked is None or any(name in parameters for name in self.blocked)

    def sorts_operands(self, parameters: Collection[str]) -> bool:
        return self.sorts_rows and not any(name in parameters for name in self.gathers_by)

    def sorts_result(self, parameters: Collection[str]) -> bool:
        return self.sorts_rows and self.scatters_by not in parameters

    def pads_with_zeros(self, parameters: Collection[str]) -> bool:
        return self.counts_by is not None and self.counts_by not in parameters

    def fitted(self, case: Case, parameters: Collection[str], declared: Collection[str]) -> Case:
        """Where a token's routes cannot be taken together, each becomes a token of its own."""
        return case.near(T=case.routes).but(top_k=1) if self._parts_routes(case, parameters, declared) else case

    def obstacle(self, case: Case, parameters: Collection[str] = (), declared: Collection[str] = ()) -> str | None:
        """`declared` are the operands that the kernel takes sorted in any case."""
        if self.most_slots and case.top_k > self.most_slots:
            return f"{self.name} hold at most {self.most_slots} slots"
        if not self.takes_tiled_scales and self._sorts_tiles(case, parameters, declared):
            return f"{self.name} would part rows that share a scale"
        if why := self._parts_routes(case, parameters, declared):
            return f"with {self.name}, {why}, so it needs top_k=1"
        return None

    def _parts_routes(self, case: Case, parameters: Collection[str], declared: Collection[str]) -> str | None:
        if case.top_k > 1 and self.sorts_result(parameters) and _sums_routes(case):
            return "a kernel cannot sum a token's routes"
        if case.top_k > 1 and self._sorts_tiles(case, parameters, declared):
            return "each route of a token would have other scales"
        return None

    def _sorts_tiles(self, case: Case, parameters: Collection[str], declared: Collection[str]) -> bool:
        return any(self.sorts_operands(parameters) or name in declared for name in case.tiled_operands)


ALIGNED = RoutingForm(
    name="aligned ids",
    rows_type="moeverify.routing.blocked:AlignedRows",
    arguments=("sorted_token_ids", "expert_ids", "num_tokens_post_padded"),
)
PACKED = RoutingForm(
    name="packed ids",
    rows_type="moeverify.routing.blocked:PackedRows",
    arguments=("sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"),
    gates="sorted_weights",
    # The slot is the top byte of an int32, and padding has top_k there.
    most_slots=127,
    # Each expert's routes are in the order of their tokens, and a kernel may rely on that.
    fixed_fields=("order",),
)
GROUPED = RoutingForm(
    name="grouped rows",
    rows_type="moeverify.routing.grouped:GroupedRows",
    arguments=(
        *("group_sizes", "group_ends", "group_starts", "row_weights"),
        *("gather_index", "scatter_index", "row_routes", "row_tokens", "row_experts", "block_starts", "block_map"),
    ),
    gates="row_weights",
    blocked=("block_starts", "block_map"),
    sorts_rows=True,
    gathers_by=("gather_index", "row_tokens"),
    scatters_by="scatter_index",
    fixed_fields=("sentinel", "tail"),
)
PADDED_GROUPS = RoutingForm(
    name="padded groups",
    rows_type="moeverify.routing.grouped:PaddedGroups",
    arguments=("padded_starts", "padded_ends", "unpadded_sizes", "padded_weights"),
    gates="padded_weights",
    sorts_rows=True,
    counts_by="unpadded_sizes",
    fixed_fields=("sentinel", "tail"),
)
SLABS = RoutingForm(
    name="slabs",
    rows_type="moeverify.routing.grouped:Slabs",
    arguments=("expert_num_tokens", "slab_weights"),
    gates="slab_weights",
    blocked=(),
    sorts_rows=True,
    takes_tiled_scales=False,
    fixed_fields=("sentinel", "tail"),
)
FORMS = (ALIGNED, PACKED, GROUPED, PADDED_GROUPS, SLABS)

PLAIN_ROUTING = ("topk_ids", "topk_weights", "top_k", "num_experts", "block_size_m")
ROUTING = (*PLAIN_ROUTING, *(name for form in FORMS for name in form.arguments))
GATES = ("topk_weights", *(form.gates for form in FORMS if form.gates))


def forms_named(names: Collection[str]) -> list[RoutingForm]:
    return [form for form in FORMS if any(name in names for name in form.arguments)]


def names_gates(names: Collection[str]) -> bool:
    return any(name in names for name in GATES)


def _sums_routes(case: Case) -> bool:
    results = (slot.axes for slot in case.slots if slot.role is Role.RETURNED)
    return any("token" in axes and "slot" not in axes for axes in results)
