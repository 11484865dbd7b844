"""The stages on activations that the layer made, which unlike drawn ones are not built to sum exactly."""

from dataclasses import replace

from torch import Tensor

from moeverify.formats import format_named
from moeverify.formats.operand import lowest_bits
from moeverify.ops.stage1.problem import Stage1Problem
from moeverify.ops.stage2.problem import Stage2Problem
from moeverify.oracle.expectation import rows_per_piece
from moeverify.oracle.summation import Sums


class FirstStage(Stage1Problem):
    """For any formats but A8W4, whose input is drawn as activations that the quantiser gives back."""

    is_drawn_for_fp8 = False

    @property
    def has_short_sums(self) -> bool:
        return super().has_short_sums and not format_named(self.case.a_format).is_quantized


class SecondStage(Stage2Problem):
    is_drawn_for_fp8 = False

    @property
    def has_short_sums(self) -> bool:
        return False

    def with_found_quantum(self) -> "SecondStage":
        """On exact data, the quantum that these very activations have."""
        if not self.case.is_exact:
            return self
        h, routes = self.operand("a"), self.contributing.live.flatten().nonzero()[:, 0]
        least = lowest_bits(self.quantum.new_zeros(()))
        for rows in routes.split(rows_per_piece(h.slot.used_width)) if len(routes) else ():
            least = least.minimum(lowest_bits(h.decode(rows)).min())
        quantum = least * self.operand("w").quantum()
        if self.case.bias:
            quantum = quantum.minimum(lowest_bits(self.operands["bias"].double()).amin(0))
        return replace(self, quantum=quantum)

    def product(self, quantum: Tensor, routes: Tensor, a: Tensor, w: Tensor) -> Sums:
        """A sum's own terms may share a larger quantum. The least of theirs is at least their harmonic sum."""
        sums = super().product(quantum, routes, a, w)
        if self.doubt or not self.case.is_exact:
            return sums
        own = (lowest_bits(a).reciprocal() @ lowest_bits(w).reciprocal()).reciprocal()
        return replace(sums, quantum=sums.quantum.maximum(own))
