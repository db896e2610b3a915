# mypy: disable-error-code="assignment, misc"
"""The GPU form of `SelectiveScan`. `scan.py` has the recurrence and the layouts."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.kernel_parts import silu
from tidehorn.mixers.base import Batch
from tidehorn.mixers.spans import read_span
from tidehorn.overlap import OVERLAP


@triton.jit
def softplus(x: tl.tensor) -> Any:
    small = tl.exp(-tl.abs(x))  # 1 + small would round away the digits of a small step, so that takes the series
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def gated(y: tl.tensor, gate: tl.tensor) -> Any:
    return y * silu(gate.to(tl.float32))


@triton.jit
def _selective_scan(
    states: tl.tensor, xs: tl.tensor, a: tl.tensor, d: tl.tensor, dt_bias: tl.tensor, dt: tl.tensor, bc: tl.tensor,
    gates: tl.tensor, mixed: tl.tensor, spans: tl.tensor,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, BC_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """A thread walks one channel of one sequence, with the state in a tuple of registers, so threads never talk.

    It writes BLOCK_T tokens' results together, which lets it ask for all their inputs at once.
    """
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    live = channel < CHANNELS
    skip, bias = tl.load(d + channel, live, 0.0), tl.load(dt_bias + channel, live, 0.0)
    rates = ()
    for n in tl.static_range(SIZE):
        rates += (tl.load(a + n * CHANNELS + channel, live, 0.0) * 1.4426950408889634,)
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    kept = states + seat * SIZE * CHANNELS + channel
    state = ()
    for n in tl.static_range(SIZE):
        state += (tl.load(kept + n * CHANNELS, live & (position > 0), 0.0).to(tl.float32),)
    for start in range(0, length, BLOCK_T):
        results = ()
        for lane in tl.static_range(BLOCK_T):
            token = first + tl.minimum(start + lane, length - 1)
            x = tl.load(xs + token * CHANNELS + channel, live, 0.0).to(tl.float32)
            step = softplus(tl.load(dt + token * CHANNELS + channel, live, 0.0) + bias)
            step = tl.where(start + lane < length, step, 0.0)  # which leaves the state as it is
            y, drive = x * skip, x * step
            later = ()
            for n in tl.static_range(SIZE):
                later += (tl.exp2(step * rates[n]) * state[n] + drive * tl.load(bc + token * BC_STRIDE + n),)
                y += later[n] * tl.load(bc + token * BC_STRIDE + SIZE + n)
            state = later
            results += (gated(y, tl.load(gates + token * GATE_STRIDE + channel, live, 0.0)),)
        for lane in tl.static_range(BLOCK_T):
            target = mixed + (first + start + lane) * CHANNELS + channel
            tl.store(target, results[lane].to(mixed.dtype.element_ty), live & (start + lane < length))
    for n in tl.static_range(SIZE):
        tl.store(kept + n * CHANNELS, state[n].to(states.dtype.element_ty), live)


def selective_scan(
    batch: Batch, states: Tensor,
    x: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, dt: Tensor, selection: Tensor, projected: Tensor,
) -> Tensor:  # fmt: skip
    size, channels = a.shape
    mixed, bc, gates = x.new_empty(x.shape), selection[:, -2 * size :], projected[:, -channels:]
    for spans, block_t, warps in (batch.singles, 1, 4), (batch.chunks, 4, 2):
        if len(spans):
            _selective_scan[triton.cdiv(channels, 32 * warps), len(spans)](
                states, x, a, d, dt_bias, dt, bc, gates, mixed, spans, channels, size, bc.stride(0), gates.stride(0),
                block_t, 32 * warps, num_warps=warps, launch_pdl=OVERLAP,
            )  # fmt: skip
    return mixed
