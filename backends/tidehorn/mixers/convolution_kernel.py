# mypy: disable-error-code="assignment, misc, union-attr"
"""The GPU form of `CausalConv`."""

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.kernel_parts import silu
from tidehorn.mixers.base import TILE, Batch
from tidehorn.mixers.spans import read_span
from tidehorn.overlap import OVERLAP

TILED = 16, 512, 2  # tokens, channels and warps of a program


@triton.jit
def _convolve(
    x: tl.tensor, recent: tl.tensor, taps: tl.tensor, bias: tl.tensor, mixed: tl.tensor, spans: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """A thread walks BLOCK_T tokens of a tile, with its inputs in a tuple of registers, so it reads each one once.

    Only the program at a chunk's start reads the seat, so it is the one to write it.
    """
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    live = channel < CHANNELS
    shift, weights = 0.0 if bias is None else tl.load(bias + channel, live).to(tl.float32), ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS + channel, live).to(tl.float32),)
    first, length, position, seat, _source, _pages, skipped = read_span(spans, tl.program_id(2))
    start = tl.program_id(1) * BLOCK_T
    if start >= length:
        return
    x += (first + start) * STRIDE + channel
    recent += (seat + 1) * (TAPS - 1) * CHANNELS + channel  # its end, so that it takes the same indices as x
    opens, inputs = skipped + start == 0, ()
    for index in tl.static_range(1 - TAPS, 0):
        inputs += (
            tl.load(tl.where(opens, recent + index * CHANNELS, x + index * STRIDE), live & (position + start > 0), 0.0),
        )
    for index in tl.static_range(BLOCK_T):
        inputs += (tl.load(x + index * STRIDE, live & (start + index < length), 0.0),)
    if opens:
        last = ()
        for index in tl.static_range(1 - TAPS, 0):
            own = length + index >= 0
            place = tl.where(own, x + (length + index).to(tl.int64) * STRIDE, recent + (length + index) * CHANNELS)
            last += (tl.load(place, live & (own | (position > 0)), 0.0),)
        tl.debug_barrier()
        for index in tl.static_range(1 - TAPS, 0):
            tl.store(recent + index * CHANNELS, last[index + TAPS - 1], live)
    for index in tl.static_range(BLOCK_T):
        total = shift
        for tap in tl.static_range(TAPS):
            total += inputs[index + tap] * weights[tap]
        if SILU:
            total = silu(total)
        target = mixed + (first + start + index) * CHANNELS + channel
        tl.store(target, total.to(mixed.dtype.element_ty), live & (start + index < length))


def convolve(batch: Batch, recent: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
    channels = x.shape[1]
    mixed = x.new_empty(x.shape)
    for spans, tokens, (block_t, block_c, warps) in (batch.singles, 1, (1, 512, 2)), (batch.tiles, TILE, TILED):
        if len(spans):
            _convolve[triton.cdiv(channels, block_c), tokens // block_t, len(spans)](
                x, recent, taps, bias, mixed, spans, x.stride(0), channels, len(taps), activate,
                block_t, block_c, num_warps=warps, launch_pdl=OVERLAP,
            )  # fmt: skip
    return mixed
