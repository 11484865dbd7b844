"""Which op a kernel's signature means, or the tensors of a call, when nobody has named one.

Ties are refused, so a new op or argument could take a kernel away from its op, or make it ambiguous. The question is
therefore first put to the first release's ops, with the argument names that they had then. Today's ops are asked only
where that release would have refused.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass

from moeverify.cases.case import Case
from moeverify.declaration import Declaration
from moeverify.ops import case_type, op_named, op_names
from moeverify.records.kernel_info import known_parameters
from moeverify.routing import ROUTING


@dataclass(frozen=True)
class _Names:
    operands: frozenset[str]
    # All that a kernel may name, the operands included.
    offered: frozenset[str]

    def fit(self, parameters: Collection[str]) -> tuple[int, int]:
        """How many of the parameters are offered. Routing is common to most ops, so their operands break a tie."""
        named_operands = len(self.operands) if self.operands.issubset(parameters) else 0
        return len(self.offered.intersection(parameters)), named_operands


def _names(operands: str, *others: str) -> _Names:
    return _Names(frozenset(operands.split()), frozenset(" ".join([operands, *others, "config"]).split()))


# A record of the first release. Nothing is ever added to it, and so it reads nothing from the ops.
_PLAIN = "topk_ids topk_weights top_k num_experts block_size_m"
_ALIGNED = "sorted_token_ids expert_ids num_tokens_post_padded"
_PACKED = "sorted_ids sorted_weights sorted_expert_ids num_valid_ids"
_ROUTING = f"{_PLAIN} {_ALIGNED} {_PACKED}"
_ACTIVATION = "activation swiglu_limit situ_beta situ_linear_beta"
_STAGE = "bias doweight plan expert_mask inter_dim_pad"
_RELEASED = {
    "align": _names("topk_ids", _PLAIN),
    "dgrad": _names("grad weight", "grad_per_route input_per_route", _ROUTING),
    "moe": _names(
        "x w1 w1_scale w2 w2_scale",
        "fnuz bias1 bias2 doweight_stage1 inter_dim_pad intermediates",
        _ACTIVATION,
        _ROUTING,
    ),
    "quantize": _names("x", "fnuz mx_format scale_rule"),
    "reduce": _names("route_out", "out_mode plan topk_ids top_k num_experts"),
    "sort": _names("topk_ids topk_weights", "expert_mask", _PLAIN),
    "stage1": _names("a a_scale w w_scale", "requantize", _STAGE, _ACTIVATION, _ROUTING),
    "stage2": _names("a a_scale w w_scale", "out_mode sorted_rows reduce", _STAGE, _ROUTING),
    "wgrad": _names("grad input", "weight_shape grad_per_route input_per_route", _ROUTING),
}


def ops_for_signature(parameters: Collection[str], required: Collection[str]) -> list[str]:
    """The ops that fit best: one, or those that tie. `required` are the parameters without a default."""
    best = _best_fits(parameters, _RELEASED)
    # The release left an unknown parameter to its default, but refused routing that the op withholds.
    needed = {*required, *(name for name in parameters if name in _ROUTING.split())}
    if len(best) == 1 and needed <= _RELEASED[best[0]].offered:
        return best
    # A layer is differentiated only if that is asked for.
    ops = (op for op in op_names() if "grad" in parameters or not case_type(op).differentiated)
    return _best_fits(parameters, {op: _names_today(op) for op in ops})


def left_alone(optional: Collection[str], required: Collection[str], declared: Declaration) -> list[str]:
    """Of the parameters that have a default, those that keep it because they did in the first release.

    A kernel gets the newer arguments once it shows that it knows of them, by requiring one or by a newer declaration.
    For `out` that must be a declaration about the output.
    """
    released = {name for names in _RELEASED.values() for name in names.offered}
    newer = {name for op in op_names() for name in known_parameters(op)} - released
    op_is_newer = declared.op is not None and declared.op not in _RELEASED
    declares_newer = declared.operand_formats or declared.pinned or declared.conventions.departures
    knows = op_is_newer or declares_newer or not newer.isdisjoint(required)
    wants_out = declared.out_holds or declared.out_dtype
    return [name for name in optional if name in newer and not (wants_out if name == "out" else knows)]


def ops_for_tensors(axes: Mapping[str, int]) -> list[str]:
    """The ops whose operands are tensors of these names, with so many axes each. There may be none, or several."""
    released = [op for op in _RELEASED if _was_called_with(op, axes)]
    fitting = [op for op in op_names() if _has_operands_of(case_type(op), axes.keys())]
    # The release refused a further operand as an unknown argument.
    if len(released) == 1:
        operands = _RELEASED[released[0]].operands
        return [op for op in fitting if op not in _RELEASED and operands < set(case_type(op).operands)] or released
    # The stages differ only in the shapes of their operands.
    return [op for op in fitting if _has_ranks_of(case_type(op)(), axes)] if len(fitting) > 1 else fitting


def withheld_routing(op: str) -> set[str]:
    return set(ROUTING) - set(op_named(op).routing_arguments)


def _best_fits(parameters: Collection[str], names: Mapping[str, _Names]) -> list[str]:
    fits = {op: names[op].fit(parameters) for op in names}
    return [op for op in fits if fits[op] == max(fits.values())]


def _names_today(op: str) -> _Names:
    return _Names(frozenset(case_type(op).operands), frozenset(known_parameters(op)) - withheld_routing(op))


def _has_operands_of(kind: type[Case], tensors: Set[str]) -> bool:
    """An op that is compared exactly prepares the others' arguments, so it fits only if there are no more."""
    others = tensors - {*kind.operands, *kind.options()}
    return tensors >= set(kind.operands) and (kind.has_bounds or not others)


def _has_ranks_of(case: Case, axes: Mapping[str, int]) -> bool:
    return all(axes[slot.name] == len(slot.shape) for slot in case.slots[:1])


def _was_called_with(op: str, axes: Mapping[str, int]) -> bool:
    operands = _RELEASED[op].operands
    match op:
        case "align":
            return axes.keys() - {"block_size_m"} == operands
        case "sort":
            return axes.keys() - {"block_size_m", "expert_mask"} == operands
        case "quantize":
            return axes.keys() == operands
        case "stage1":
            return operands.issubset(axes) and axes["a"] == 2
        case "stage2":
            return operands.issubset(axes) and axes["a"] == 3
        case _:
            return operands.issubset(axes)
