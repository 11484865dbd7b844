"""A device on which a call takes as long as it says. As a script, it runs the command line on that device."""

import random
from dataclasses import dataclass

from moeverify.records.machine import Gpu
from moeverify.records.timing import Ceilings

STOPWATCH = "fake_device:FakeStopwatch"
GPU = Gpu("fake card", "gfx950", 1 << 36, 256, "fake", "0")
CEILINGS = Ceilings(bf16_tflops=1, fp8_tflops=2, gigabytes_per_second=100)
# Of any call, so also of a baseline.
OVERHEAD = 50


class Device:
    microseconds = 0.0
    is_capturing = is_replaying = is_timed = False


def spend(microseconds):
    Device.microseconds += microseconds


class FakeStopwatch:
    def __init__(self):
        self._noise = random.Random(0)

    def now(self):
        return Device.microseconds / 1e6

    def captured(self, launch):
        from torch.utils._pytree import tree_leaves

        Device.is_capturing = True
        returned = launch()
        Device.is_capturing = False

        def replay():
            Device.is_replaying = True
            fresh = launch()
            Device.is_replaying = False
            if fresh is not None:
                for kept, part in zip(tree_leaves(returned), tree_leaves(fresh), strict=True):
                    kept.copy_(part)
            return returned

        return replay

    def measure(self, launch, calls):
        began, Device.is_timed = Device.microseconds, True
        launch()
        Device.is_timed = False
        took = OVERHEAD + Device.microseconds - began
        Device.microseconds = began + calls * took
        return [took * self._noise.gauss(1, 0.002) for _ in range(calls)]

    def ceilings(self):
        return CEILINGS


if __name__ == "__main__":
    from moeverify.bench import timer
    from moeverify.cli import main

    @dataclass(frozen=True)
    class FakePace(timer.Pace):
        stopwatch: str = STOPWATCH

    timer.Pace = FakePace
    timer.timed_gpu = lambda machine, command: GPU
    main()
