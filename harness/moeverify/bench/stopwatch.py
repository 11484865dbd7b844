"""The only part of timing that touches a GPU: events, graphs, the cache, and the device's ceilings."""

import time
from contextlib import suppress
from functools import partial

import torch

from moeverify.bench.sampling import Launch, sample
from moeverify.child.target import GIB
from moeverify.records.rounds import typical
from moeverify.records.timing import Ceilings

# Four times the largest last-level cache, AMD's 256 MiB.
_FLUSH_BYTES = GIB
# Keeps the device busy until the host has queued the whole call, so that launch overhead is not timed.
_HEAD_START_CYCLES = 1_000_000
_LEAST_MICROSECONDS = 0.001
_PRODUCT_SIZE = 8192
_CEILING_SECONDS = 0.3


class DeviceStopwatch:
    def __init__(self) -> None:
        self._ballast = torch.ones(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
        self._capture_stream = torch.cuda.Stream()

    def now(self) -> float:
        return time.monotonic()

    def captured(self, launch: Launch) -> Launch:
        # Libraries set a stream up on first use, which they cannot do during a capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            launch()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._capture_stream):
            returned = launch()

        def replay() -> object:
            graph.replay()
            return returned

        return replay

    def measure(self, launch: Launch, calls: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for start, end in events:
            torch.cuda._sleep(_HEAD_START_CYCLES)
            # Writing would fill the cache with dirty lines, and the call would pay for evicting them.
            self._ballast.sum()
            start.record()
            launch()
            end.record()
        torch.cuda.synchronize()
        return [max(_LEAST_MICROSECONDS, round(1000 * start.elapsed_time(end), 3)) for start, end in events]

    def ceilings(self) -> Ceilings:
        """On random data, since zeros draw less power and so run faster than a kernel's operands could."""
        left, right = torch.randn(2, _PRODUCT_SIZE, _PRODUCT_SIZE, dtype=torch.bfloat16, device="cuda")
        source = torch.randn(GIB // 4, dtype=torch.float32, device="cuda")
        megaflops = 2 * _PRODUCT_SIZE**3 / 1e6
        bf16 = self._microseconds(partial(torch.mm, left, right.T))
        fp8 = self._fp8_microseconds(left, right)
        copy = self._microseconds(partial(torch.empty_like(source).copy_, source))
        return Ceilings(megaflops / bf16, fp8 and megaflops / fp8, 2 * source.nbytes / 1e3 / copy)

    def _fp8_microseconds(self, left: torch.Tensor, right: torch.Tensor) -> float | None:
        one = torch.ones((), dtype=torch.float32, device="cuda")
        for fp8 in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
            with suppress(RuntimeError, ValueError):  # A device multiplies one of the two, or neither.
                operands = (left.to(fp8), right.to(fp8).T, one, one)
                return self._microseconds(
                    partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16, use_fast_accum=True)
                )
        return None

    def _microseconds(self, launch: Launch) -> float:
        launch()
        return typical(sample([partial(self.measure, launch)], self.now, _CEILING_SECONDS)[0])
