"""Which experts each token goes to, and the forms in which kernels are told so.

`routes` draws the routing itself: `topk_ids` and `topk_weights`, which any kernel may name. A kernel that names the
arguments of a `RoutingForm` gets that form too. The form is plain data, so that cases can be planned without torch. Its
`rows_type` is the `SortedRows` that builds its arrays, reads them back and lists its typical faults. `blocked` has both
forms that ship, and `given` checks the routing that a caller made. docs/development.md says how to add a form.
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
    # Whether each expert's routes are padded to whole blocks, as `block_size_m` and the SORTED_FIELDS say.
    is_blocked: bool = False
    # Whether a kernel gets its row operands with one row for each sorted row, and returns rows in that order.
    sorts_rows: bool = False
    # The largest top_k that it can hold.
    most_slots: int | None = None
    # Those of the SORTED_FIELDS that its contract leaves no room to vary.
    fixed_fields: tuple[str, ...] = ()

    def fitted(self, case: Case) -> Case:
        """A kernel that sees only sorted rows cannot add up a token's, so each route becomes a token of its own."""
        return case.but(T=case.routes, top_k=1) if self.sorts_rows and _sums_routes(case) else case

    def obstacle(self, case: Case) -> str | None:
        if self.most_slots and case.top_k > self.most_slots:
            return f"{self.name} hold at most {self.most_slots} slots"
        if self.sorts_rows and _sums_routes(case):
            return f"with {self.name}, a kernel cannot sum a token's routes, so it needs top_k=1"
        return None


ALIGNED = RoutingForm(
    name="aligned ids",
    rows_type="moeverify.routing.blocked:AlignedRows",
    arguments=("sorted_token_ids", "expert_ids", "num_tokens_post_padded"),
    is_blocked=True,
)
PACKED = RoutingForm(
    name="packed ids",
    rows_type="moeverify.routing.blocked:PackedRows",
    arguments=("sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"),
    gates="sorted_weights",
    is_blocked=True,
    # The slot is the top byte of an int32, and padding has top_k there.
    most_slots=127,
    # Each expert's routes are in the order of their tokens, and a kernel may rely on that.
    fixed_fields=("order",),
)
FORMS = (ALIGNED, PACKED)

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
