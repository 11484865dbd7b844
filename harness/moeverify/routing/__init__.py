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
    gathers_by: str | None = None
    scatters_by: str | None = None
    # The largest top_k that it can hold.
    most_slots: int | None = None
    # Those of the SORTED_FIELDS that its contract leaves no room to vary.
    fixed_fields: tuple[str, ...] = ()

    def is_blocked(self, parameters: Collection[str]) -> bool:
        return self.blocked is None or any(name in parameters for name in self.blocked)

    def sorts_operands(self, parameters: Collection[str]) -> bool:
        return self.sorts_rows and self.gathers_by not in parameters

    def sorts_result(self, parameters: Collection[str]) -> bool:
        return self.sorts_rows and self.scatters_by not in parameters

    def fitted(self, case: Case, parameters: Collection[str]) -> Case:
        """A kernel that returns sorted rows cannot add up a token's, so each route becomes a token of its own."""
        if self.sorts_result(parameters) and _sums_routes(case):
            return case.near(T=case.routes).but(top_k=1)
        return case

    def obstacle(self, case: Case, parameters: Collection[str] = ()) -> str | None:
        if self.most_slots and case.top_k > self.most_slots:
            return f"{self.name} hold at most {self.most_slots} slots"
        if self.sorts_result(parameters) and _sums_routes(case):
            return f"with {self.name}, a kernel cannot sum a token's routes, so it needs top_k=1"
        if self.sorts_operands(parameters) and not case.rows_can_be_sorted:
            return f"{self.name} would part rows that share a scale"
        return None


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
        *("gather_index", "scatter_index", "row_routes", "block_starts", "block_map"),
    ),
    gates="row_weights",
    blocked=("block_starts", "block_map"),
    sorts_rows=True,
    gathers_by="gather_index",
    scatters_by="scatter_index",
    fixed_fields=("sentinel", "tail"),
)
SLABS = RoutingForm(
    name="slabs",
    rows_type="moeverify.routing.grouped:Slabs",
    arguments=("expert_num_tokens", "slab_weights"),
    gates="slab_weights",
    blocked=(),
    sorts_rows=True,
    fixed_fields=("sentinel", "tail"),
)
FORMS = (ALIGNED, PACKED, GROUPED, SLABS)

PLAIN_ROUTING = ("topk_ids", "topk_weights", "top_k", "num_experts", "block_size_m")
ROUTING = (*PLAIN_ROUTING, *(name for form in FORMS for name in form.arguments))
GATES = ("topk_weights", *(form.gates for form in FORMS if form.gates))


def forms_named(names: Collection[str]) -> list[RoutingForm]:
    return [form for form in FORMS if any(name in names for name in form.arguments)]


def names_gates(names: Collection[str]) -> bool:
    return any(name in names for name in GATES)


def _sums_routes(case: Case) -> bool:
    results = (slot.axes for slot in case.slots if slot.role is Role.RETURNED)
    return case.top_k > 1 and any("token" in axes and "slot" not in axes for axes in results)
