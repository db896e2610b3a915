"""The GPU form of `CausalConv`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.mixers.base import TILE, Batch
from tidehorn.mixers.spans import read_span
from tidehorn.overlap import OVERLAP

TILED = 64, 4


@triton.jit
def _inputs(
    x: tl.tensor, recent: tl.tensor, index: tl.tensor, live: tl.tensor, carried: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
) -> Any:  # fmt: skip
    """The inputs at `index` from the chunk's start. Those before it are in the seat, whose end `recent` points at."""
    own = tl.load(x + index * STRIDE, live & (index >= 0), 0.0)
    return tl.where(index >= 0, own, tl.load(recent + index * CHANNELS, live & (index < 0) & carried, 0.0))


@triton.jit
def _convolve(
    x: tl.tensor, recent: tl.tensor, taps: tl.tensor, bias: tl.tensor, mixed: tl.tensor, spans: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one tile's tokens. Only a chunk's first tile reads the seat, so it is the one to write it."""
    first, length, position, seat, _source, _pages, skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    token = tl.arange(0, BLOCK_T).to(tl.int64)[:, None]
    live = (token < length) & (channel < CHANNELS)
    x += first * STRIDE + channel
    recent += (seat + 1) * (TAPS - 1) * CHANNELS + channel
    total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS)
    if skipped > 0:
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS).to(tl.float32)
            total += tl.load(x + (token + tap + 1 - TAPS) * STRIDE, live, 0.0) * weight
    else:
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS).to(tl.float32)
            total += _inputs(x, recent, token + tap + 1 - TAPS, live, position > 0, STRIDE, CHANNELS) * weight
        back = tl.arange(0, BLOCK_K).to(tl.int64)[:, None] + 1 - TAPS
        kept = (back < 0) & (channel < CHANNELS)
        last = _inputs(x, recent, length + back, kept, position > 0, STRIDE, CHANNELS)
        tl.debug_barrier()
        tl.store(recent + back * CHANNELS, last, kept)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(mixed + (first + token) * CHANNELS + channel, total.to(mixed.dtype.element_ty), live)


def convolve(batch: Batch, recent: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    channels = x.shape[1]
    mixed = x.new_empty(x.shape)
    for spans, block_t, block_c, warps in (batch.singles, 1, 256, 1), (batch.tiles, TILE, *TILED):
        if len(spans):
            _convolve[triton.cdiv(channels, block_c), len(spans)](
                x, recent, taps, bias, mixed, spans, x.stride(0), channels, len(taps), silu,
                block_t, block_c, triton.next_power_of_2(len(taps) - 1), num_warps=warps, launch_pdl=OVERLAP,
            )  # fmt: skip
    return mixed
