"""int8 with one fp32 scale for each row. test_additions.py puts this file in moeverify/formats."""

from dataclasses import replace

import torch

from moeverify.formats.operand import Operand
from moeverify_references.formats import power_of_two


class Int8Operand(Operand):
    def dequantize(self, values, scales):
        return values.double() * scales

    def times(self, factors):
        return replace(self, values=self.values * factors.sign().char(), scales=self.scales * factors.abs().float())

    @classmethod
    def encode(cls, slot, matrix, draws, is_exact):
        largest = matrix.abs().amax(1, keepdim=True)
        scales = torch.where(largest == 0, 1, largest) / 127
        if is_exact:
            scales = power_of_two(torch.frexp(scales).exponent + draws.integers("spare bits", 0, 1, len(matrix), 1))
        else:
            scales = scales * (1 + draws.bell("headroom", len(matrix), 1).abs() / 4)
        scales = scales.float().clamp(min=2.0**-126)
        return cls(slot, (matrix / scales).round().nan_to_num().char(), scales)
