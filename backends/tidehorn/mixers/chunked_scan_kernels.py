"""GPU forms of `ChunkedScan`, for chunks and for single tokens. One program takes one head of one sequence.

`scan.py` has the recurrence and the layouts. A head's state is [channels, size].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.mixers.base import TILE, Batch
from tidehorn.mixers.scan import ChunkedScan
from tidehorn.mixers.scan_kernel import gated, softplus
from tidehorn.mixers.spans import read_span
from tidehorn.overlap import OVERLAP

SINGLE_WARPS, CHUNK_WARPS = 2, 4
PLACES = tl.constexpr(16)  # the most tokens that can wait


class Shape(NamedTuple):
    """Each is a `tl.constexpr`."""

    heads: Any
    dim: Any
    size: Any
    groups: Any
    stride: Any  # of `projected`
    least: Any
    most: Any
    deferred: Any
    block_d: Any
    block_n: Any


@triton.jit
def _step(projected: tl.tensor, dt_bias: tl.tensor, token: tl.tensor, there: tl.tensor, S: tl.tuple) -> Any:
    raw = tl.load(projected + (token + 1) * S.stride - S.heads + tl.program_id(0), there, 0.0)
    step = softplus(raw + tl.load(dt_bias + tl.program_id(0)))
    return tl.where(there, tl.minimum(tl.maximum(step, S.least), S.most), 0.0)


@triton.jit
def _x(rows: tl.tensor, there: tl.tensor, S: tl.tuple) -> Any:
    """Pointers to this head's channels in rows [tokens], and their mask."""
    offset = tl.arange(0, S.block_d)[None, :]
    return rows[:, None] + tl.program_id(0) * S.dim + offset, there[:, None] & (offset < S.dim)


@triton.jit
def _b(rows: tl.tensor, there: tl.tensor, S: tl.tuple) -> Any:
    """The same for its group's B."""
    slot, group = tl.arange(0, S.block_n)[None, :], tl.program_id(0) // (S.heads // S.groups)
    return rows[:, None] + S.heads * S.dim + group * S.size + slot, there[:, None] & (slot < S.size)


@triton.jit
def _load(place: tl.tuple) -> Any:
    return tl.load(place[0], place[1], 0.0)


@triton.jit
def _state(states: tl.tensor, seat: tl.tensor, S: tl.tuple) -> Any:
    offset, slot = tl.arange(0, S.block_d)[:, None], tl.arange(0, S.block_n)[None, :]
    head = states + (seat * S.heads + tl.program_id(0)) * (S.dim * S.size)
    return head + offset * S.size + slot, (offset < S.dim) & (slot < S.size)


@triton.jit
def _waiting(recent: tl.tensor, steps: tl.tensor, seat: tl.tensor, count: tl.tensor, S: tl.tuple) -> Any:
    """The steps of the first `count` places, and pointers to each place's step and row."""
    lane = tl.arange(0, PLACES)
    own = steps + (seat * S.heads + tl.program_id(0)) * S.deferred + lane
    return (
        tl.load(own, lane < count, 0.0),
        own,
        recent + (seat * S.deferred + lane) * (S.heads * S.dim + S.groups * S.size),
    )


@triton.jit
def _remains(step: tl.tensor, rate: tl.tensor) -> Any:
    """What is left after a run of tokens: of each one's drive, and of the state before them."""
    whole = tl.sum(step) * rate
    return step * tl.exp(whole - tl.cumsum(step, 0) * rate), tl.exp(whole)


@triton.jit
def _fold(state: tl.tensor, shares: tl.tensor, fade: tl.tensor, x: tl.tensor, b: tl.tensor) -> Any:
    return tl.dot(tl.trans((x * shares[:, None]).to(x.dtype)), b, state * fade, input_precision="ieee")


@triton.jit
def _scan_chunk(
    states: tl.tensor, recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, d: tl.tensor,
    dt_bias: tl.tensor, projected: tl.tensor, mixed: tl.tensor, spans: tl.tensor, S: tl.tuple, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    rate, skip, lane = tl.load(a + tl.program_id(0)), tl.load(d + tl.program_id(0)), tl.arange(0, BLOCK_T)
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    kept, held = _state(states, seat, S)
    state = tl.load(kept, held & (position > 0), 0.0).to(tl.float32)
    waited, step_places, places = _waiting(recent, steps, seat, position % S.deferred, S)
    if position % S.deferred:
        state = _fold(
            state, *_remains(waited, rate), _load(_x(places, waited > 0, S)), _load(_b(places, waited > 0, S))
        )
    for start in range(0, length, BLOCK_T):
        token, there = first + start + lane, start + lane < length
        rows = convolved + token * (S.heads * S.dim + 2 * S.groups * S.size)
        x, b, c = _load(_x(rows, there, S)), _load(_b(rows, there, S)), _load(_b(rows + S.groups * S.size, there, S))
        gate, step = _load(_x(projected + token * S.stride, there, S)), _step(projected, dt_bias, token, there, S)
        decay = tl.cumsum(step, 0) * rate
        fade = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0)) * step[None, :]
        within = tl.where(lane[:, None] >= lane[None, :], tl.dot(c, tl.trans(b), input_precision="ieee") * fade, 0)
        y = tl.dot(c, tl.trans(state.to(x.dtype)), input_precision="ieee") * tl.exp(decay)[:, None]
        y = tl.dot(within.to(x.dtype), x, y, input_precision="ieee")
        target, live = _x(mixed + token * (S.heads * S.dim), there, S)
        tl.store(target, gated(y + x * skip, gate), live)
        state = _fold(state, *_remains(step, rate), x, b)
    tl.debug_barrier()
    tl.store(kept, state.to(states.dtype.element_ty), held)
    tl.store(step_places, 0.0, tl.arange(0, PLACES) < S.deferred - 1)


@triton.jit
def _scan_single(
    states: tl.tensor, recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, d: tl.tensor,
    dt_bias: tl.tensor, projected: tl.tensor, mixed: tl.tensor, spans: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    rate, skip = tl.load(a + tl.program_id(0)), tl.load(d + tl.program_id(0))
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    kept, held = _state(states, seat, S)
    state = tl.load(kept, held & (position > 0), 0.0)
    lane, count = tl.arange(0, PLACES), position % S.deferred
    waited, step_places, places = _waiting(recent, steps, seat, count, S)
    # The token joins those that wait. Each row of C is the token's, which lays it out as the state is.
    own, everywhere = lane == count, lane >= 0
    row = convolved + first * (S.heads * S.dim + 2 * S.groups * S.size) + lane * 0
    step = tl.where(own, _step(projected, dt_bias, first, True, S), waited)
    rows = tl.where(own, row, places)
    x, b = _load(_x(rows, lane <= count, S)), _load(_b(rows, lane <= count, S))
    c = _load(_b(row + S.groups * S.size, everywhere, S)).to(tl.float32)
    token, there = first + tl.arange(0, 1), tl.full([1], True, tl.int1)
    gate = _load(_x(projected + token * S.stride, there, S))

    shares, fade = _remains(step, rate)
    carried = tl.sum(state.reshape(S.block_d // PLACES, PLACES, S.block_n) * c[None], 2).reshape(1, S.block_d)
    weight = (tl.sum(b * c, 1) * shares + tl.where(own, skip, 0.0))[:, None]
    y = tl.sum(tl.where(((step > 0) | own)[:, None], x * weight, 0.0), 0, keep_dims=True) + carried * fade
    target, live = _x(mixed + token * (S.heads * S.dim), there, S)
    tl.store(target, gated(y, gate), live)

    if count == S.deferred - 1:
        # A few channels at a time, from the cache, so that this rare path does not claim registers from the usual one.
        tl.debug_barrier()
        run_b = _load(_b(rows, step > 0, S))
        for start in tl.range(0, S.dim, PLACES, num_stages=1):
            offset, slot = start + tl.arange(0, PLACES), tl.arange(0, S.block_n)[None, :]
            part = states + ((seat * S.heads + tl.program_id(0)) * S.dim + offset[:, None]) * S.size + slot
            inside = (offset[:, None] < S.dim) & (slot < S.size)
            run_x = tl.load(
                rows[:, None] + tl.program_id(0) * S.dim + offset[None, :],
                (step > 0)[:, None] & (offset[None, :] < S.dim),
                0.0,
            )
            folded = _fold(tl.load(part, inside & (position > 0), 0.0).to(tl.float32), shares, fade, run_x, run_b)
            tl.store(part, folded.to(states.dtype.element_ty), inside)
    else:
        if position == 0:
            tl.store(kept, 0.0, held)
        x_places, x_live = _x(places, own, S)
        tl.store(x_places, x, x_live)
        if tl.program_id(0) % (S.heads // S.groups) == 0:
            b_places, b_live = _b(places, own, S)
            tl.store(b_places, _load(_b(row, own, S)), b_live)
        tl.store(step_places, step, own)


def chunked_scan(
    scan: ChunkedScan, batch: Batch, states: Tensor,
    convolved: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, projected: Tensor,
    recent: Tensor | None = None, steps: Tensor | None = None,
) -> Tensor:  # fmt: skip
    mixed, heads = scan.like(convolved, a), len(a)
    blocks = (max(16, triton.next_power_of_2(size)) for size in (scan.head_dim, scan.size))
    sizes = heads, scan.head_dim, scan.size, scan.groups, projected.shape[1], scan.least_step, scan.most_step
    shape = Shape(*map(tl.constexpr, (*sizes, scan.deferred, *blocks)))
    waiting = (recent, steps) if scan.deferred > 1 else (convolved, a)  # never touched, and there only for their types
    tensors = states, *waiting, convolved, a, d, dt_bias, projected, mixed
    if len(batch.singles):
        _scan_single[heads, len(batch.singles)](
            *tensors, batch.singles, shape, num_warps=SINGLE_WARPS, launch_pdl=OVERLAP
        )
    if len(batch.chunks):
        tile = TILE if convolved.itemsize == 2 else 16  # FP32 products have no tensor cores, and are unrolled
        _scan_chunk[heads, len(batch.chunks)](
            *tensors, batch.chunks, shape, tile, num_warps=CHUNK_WARPS, num_stages=2, launch_pdl=OVERLAP
        )
    return mixed
