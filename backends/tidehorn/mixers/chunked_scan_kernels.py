"""GPU forms of `ChunkedScan`, for chunks and for single tokens. A program takes one head of one sequence, or a few.

`scan.py` has the recurrence and the layouts. A head's state is [channels, size].
"""

from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.mixers.base import TILE, Batch
from tidehorn.mixers.scan import ChunkedScan
from tidehorn.mixers.scan_kernel import gated, softplus
from tidehorn.mixers.spans import read_span
from tidehorn.overlap import OVERLAP, follow

JOINED_HEADS, JOIN_WARPS, READ_WARPS, CHUNK_WARPS = 8, 2, 4, 4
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
def _step(
    projected: tl.tensor, dt_bias: tl.tensor, token: tl.tensor, head: tl.tensor, there: tl.tensor, S: tl.tuple
) -> Any:
    raw = tl.load(projected + (token + 1) * S.stride - S.heads + head, there, 0.0)
    step = softplus(raw + tl.load(dt_bias + head))
    return tl.where(there, tl.minimum(tl.maximum(step, S.least), S.most), 0.0)


@triton.jit
def _x(rows: tl.tensor, there: tl.tensor, S: tl.tuple) -> Any:
    """Pointers to this head's channels in rows [tokens], and their mask."""
    offset = tl.arange(0, S.block_d)[None, :]
    return rows[:, None] + tl.program_id(0) * S.dim + offset, there[:, None] & (offset < S.dim)


@triton.jit
def _b(rows: tl.tensor, there: tl.tensor, S: tl.tuple, HEADS: tl.constexpr = 1) -> Any:
    """The same for its group's B."""
    slot, group = tl.arange(0, S.block_n)[None, :], tl.program_id(0) * HEADS // (S.heads // S.groups)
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
def _waiting(recent: tl.tensor, steps: tl.tensor, seat: tl.tensor, head: tl.tensor, S: tl.tuple) -> Any:
    """Pointers to each place's step and row."""
    lane, width = tl.arange(0, PLACES), S.heads * S.dim + S.groups * S.size
    return steps + (seat * S.heads + head) * S.deferred + lane, recent + (seat * S.deferred + lane) * width


@triton.jit
def _remains(step: tl.tensor, rate: tl.tensor) -> Any:
    """What is left after a run of tokens, which lie along the last axis: of each one's drive, and of the state."""
    LAST: tl.constexpr = len(step.shape) - 1
    whole = tl.sum(step, LAST, keep_dims=LAST > 0) * rate
    return step * tl.exp(whole - tl.cumsum(step, LAST) * rate), tl.exp(whole)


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
    step_places, places = _waiting(recent, steps, seat, tl.program_id(0), S)
    if position % S.deferred:
        waited = tl.load(step_places, tl.arange(0, PLACES) < position % S.deferred, 0.0)
        state = _fold(
            state, *_remains(waited, rate), _load(_x(places, waited > 0, S)), _load(_b(places, waited > 0, S))
        )
    for start in range(0, length, BLOCK_T):
        token, there = first + start + lane, start + lane < length
        rows = convolved + token * (S.heads * S.dim + 2 * S.groups * S.size)
        x, b, c = _load(_x(rows, there, S)), _load(_b(rows, there, S)), _load(_b(rows + S.groups * S.size, there, S))
        gate = _load(_x(projected + token * S.stride, there, S))
        step = _step(projected, dt_bias, token, tl.program_id(0), there, S)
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
def _join_single(
    recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, d: tl.tensor, dt_bias: tl.tensor,
    projected: tl.tensor, mixed: tl.tensor, fades: tl.tensor, spans: tl.tensor, S: tl.tuple, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """The token joins those that wait. Leaves their part of its result in `mixed`, and the state's share in `fades`."""
    head, lane = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, PLACES)
    rate, skip = tl.load(a + head), tl.load(d + head)
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    own, earlier = lane == position % S.deferred, lane < position % S.deferred
    step_places, places = _waiting(recent, steps, seat, head, S)
    row = convolved + first * (S.heads * S.dim + 2 * S.groups * S.size) + lane * 0
    rows, offset = tl.where(own, row, places), tl.arange(0, S.block_d)
    channel, inside = head[:, :, None] * S.dim + offset, (offset < S.dim)[None, None, :]
    # x is [heads, places, channels]. Each row of C is the token's.
    x = tl.load(rows[None, :, None] + channel, (own | earlier)[None, :, None] & inside, 0.0)
    b, c = _load(_b(rows, own | earlier, S, HEADS)), _load(_b(row + S.groups * S.size, lane >= 0, S, HEADS))
    step = tl.where(own, _step(projected, dt_bias, first, head, True, S), tl.load(step_places, earlier[None, :], 0.0))

    shares, fade = _remains(step, rate)
    weight = tl.where(step > 0, tl.sum(b.to(tl.float32) * c, 1) * shares, 0.0) + tl.where(own, skip, 0.0)
    y = tl.sum(tl.where(weight[:, :, None] != 0, x * weight[:, :, None], 0.0), 1, keep_dims=True)  # a gap may hold NaN
    tl.store(mixed + first * (S.heads * S.dim) + channel, y, inside)
    tl.store(fades + tl.program_id(1) * S.heads + head, fade)
    tl.store(places[None, :, None] + channel, x, own[None, :, None] & inside)
    tl.store(step_places, step, own[None, :])
    if tl.program_id(0) * HEADS % (S.heads // S.groups) == 0:
        b_places, b_live = _b(places, own, S, HEADS)
        tl.store(b_places, b, b_live)


@triton.jit
def _read_single(
    states: tl.tensor, recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, projected: tl.tensor,
    mixed: tl.tensor, fades: tl.tensor, spans: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    """Adds the state's part. It does little else, so that many programs are waiting for memory at any moment."""
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1), False)
    kept, held = _state(states, seat, S)
    state = tl.load(kept, held & (position > 0), 0.0)  # only an earlier step wrote it
    follow()
    if length == 0:
        return
    token, there = first + tl.arange(0, 1), tl.full([1], True, tl.int1)
    row, lane = convolved + first * (S.heads * S.dim + 2 * S.groups * S.size), tl.arange(0, 8)
    c = _load(_b(row + S.groups * S.size + lane * 0, lane >= 0, S))  # in as many rows as lays it out as the state is
    gate, target = _load(_x(projected + token * S.stride, there, S)), _x(mixed + token * (S.heads * S.dim), there, S)
    y, fade = _load(target), tl.load(fades + tl.program_id(1) * S.heads + tl.program_id(0))
    carried = tl.sum(state.reshape(S.block_d // 8, 8, S.block_n) * c.to(tl.float32)[None], 2).reshape(1, S.block_d)
    tl.debug_barrier()
    tl.store(target[0], gated(y + carried * fade, gate), target[1])

    if position % S.deferred == S.deferred - 1:
        # A few channels at a time, from the cache, so that this rare path does not claim registers from the usual one.
        step_places, places = _waiting(recent, steps, seat, tl.program_id(0), S)
        step = tl.load(step_places, tl.arange(0, PLACES) < S.deferred, 0.0)
        shares, b = _remains(step, tl.load(a + tl.program_id(0)))[0], _load(_b(places, step > 0, S))
        for start in tl.range(0, S.dim, PLACES, num_stages=1):
            offset, slot = start + tl.arange(0, PLACES), tl.arange(0, S.block_n)[None, :]
            part = states + ((seat * S.heads + tl.program_id(0)) * S.dim + offset[:, None]) * S.size + slot
            inside = (offset[:, None] < S.dim) & (slot < S.size)
            x = tl.load(
                places[:, None] + tl.program_id(0) * S.dim + offset, (step > 0)[:, None] & (offset < S.dim), 0.0
            )
            folded = _fold(tl.load(part, inside & (position > 0), 0.0).to(tl.float32), shares, fade, x, b)
            tl.store(part, folded.to(states.dtype.element_ty), inside)
    elif position == 0:
        tl.store(kept, 0.0, held)


def chunked_scan(
    scan: ChunkedScan, batch: Batch, states: Tensor,
    convolved: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, projected: Tensor, recent: Tensor, steps: Tensor,
) -> Tensor:  # fmt: skip
    mixed, heads = scan.like(convolved, a), len(a)
    blocks = (max(16, triton.next_power_of_2(size)) for size in (scan.head_dim, scan.size))
    sizes = heads, scan.head_dim, scan.size, scan.groups, projected.shape[1], scan.least_step, scan.most_step
    shape = Shape(*map(tl.constexpr, (*sizes, scan.deferred, *blocks)))
    if rows := len(batch.singles):
        fades, joined = mixed.new_empty(rows, heads), gcd(heads // scan.groups, JOINED_HEADS)
        _join_single[heads // joined, rows](
            recent, steps, convolved, a, d, dt_bias, projected, mixed, fades, batch.singles, shape, joined,
            num_warps=JOIN_WARPS, launch_pdl=OVERLAP,
        )  # fmt: skip
        _read_single[heads, rows](
            states, recent, steps, convolved, a, projected, mixed, fades, batch.singles, shape,
            num_warps=READ_WARPS, launch_pdl=OVERLAP,
        )  # fmt: skip
    if len(batch.chunks):
        tile = TILE if convolved.itemsize == 2 else 16  # FP32 products have no tensor cores, and are unrolled
        _scan_chunk[heads, len(batch.chunks)](
            states, recent, steps, convolved, a, d, dt_bias, projected, mixed, batch.chunks, shape, tile,
            num_warps=CHUNK_WARPS, num_stages=2, launch_pdl=OVERLAP,
        )  # fmt: skip
    return mixed
