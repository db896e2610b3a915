"""The machine's measured ceilings, and the least time in which they allow a model's work to be done."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter

import torch

from tidehorn.program import BlockCall, Program
from tidehorn.quantised import FP8


def seconds(work: Callable[[], object], repeats: int = 3, warm: Callable[[], object] | None = None) -> float:
    """The median, after a run to warm up."""
    times = []
    for call in [warm or work] + [work] * repeats:
        start = perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(perf_counter() - start)
    return median(times[1:])


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float  # bytes a second, counting those read and those written
    arithmetic: float  # floating-point operations a second
    fp8_arithmetic: float

    @classmethod
    def measure(cls, device: str, dtype: torch.dtype) -> "Ceilings":
        side = 8192 if device == "cuda" else 1024
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        source = torch.randn(32 * side * side, device=device, dtype=dtype)
        target, codes, one = torch.empty_like(source), matrix.to(FP8), torch.ones((), device=device)

        def rate(amount: float, work: Callable[[], object]) -> float:
            return 5 * amount / seconds(lambda: [work() for _ in range(5)])

        arithmetic = fp8 = rate(2 * side**3, lambda: matrix @ matrix)
        if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
            fp8 = rate(2 * side**3, lambda: torch._scaled_mm(codes, codes.T, one, one, None, None, dtype, True))
        return cls(rate(2 * source.nbytes, lambda: target.copy_(source)), arithmetic, fp8)

    def __str__(self) -> str:
        rates = self.bandwidth / 1e12, self.arithmetic / 1e12, self.fp8_arithmetic / 1e12
        return "{:.2f} TB/s, {:.1f} TFLOP/s, {:.1f} in FP8".format(*rates)

    def _product(self, matrix: torch.Tensor, tokens: int) -> float:
        """INT4 has two weights in a byte, and a CPU multiplies integers at least twice as fast as floats."""
        count = matrix.numel() * (2 if matrix.dtype == torch.uint8 else 1)
        rate = self.fp8_arithmetic if matrix.dtype == FP8 else self.arithmetic
        rate *= 2 if matrix.itemsize == 1 and not torch.cuda.is_available() else 1
        return max(matrix.nbytes / self.bandwidth, 2 * count * tokens / rate)

    def products(self, program: Program, passes: list[str], tokens: int) -> float:
        """Seconds for the matrix products of these passes over this many tokens at once."""
        matrices = [
            block.weights[call.inputs[1] or ""].empty(device="meta")
            for name in passes
            for stage in program.passes[name].stages
            if isinstance(stage, BlockCall) and (block := program.blocks[stage.block])
            for call in block.calls
            if call.operator.endswith("Linear")
        ]
        return sum(self._product(matrix, tokens) for matrix in matrices)

    def state(self, program: Program, pool: str) -> float:
        """Seconds to read one entry of a pool."""
        return sum(state.entry.empty(device="meta").nbytes for state in program.kept_in(pool).values()) / self.bandwidth
