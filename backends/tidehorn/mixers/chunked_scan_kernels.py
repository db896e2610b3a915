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
from tidehorn.overlap import OVERLAP

MOST_HEADS, CROWD = 8, 128  # for one program, once there are this many single tokens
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
def _x(rows: tl.tensor, there: tl.tensor, head: tl.tensor, S: tl.tuple) -> Any:
    """Pointers to a head's channels in rows [tokens], and their mask."""
    offset = tl.arange(0, S.block_d)[None, :]
    return rows[:, None] + head * S.dim + offset, there[:, None] & (offset < S.dim)


@triton.jit
def _b(rows: tl.tensor, there: tl.tensor, head: tl.tensor, S: tl.tuple) -> Any:
    """The same for its group's B."""
    slot, group = tl.arange(0, S.block_n)[None, :], head // (S.heads // S.groups)
    return rows[:, None] + S.heads * S.dim + group * S.size + slot, there[:, None] & (slot < S.size)


@triton.jit
def _load(place: tl.tuple) -> Any:
    return tl.load(place[0], place[1], 0.0)


@triton.jit
def _store(place: tl.tuple, values: tl.tensor) -> None:
    tl.store(place[0], values.to(place[0].dtype.element_ty), place[1])


@triton.jit
def _state(states: tl.tensor, seat: tl.tensor, head: tl.tensor, S: tl.tuple) -> Any:
    offset, slot = tl.arange(0, S.block_d)[:, None], tl.arange(0, S.block_n)[None, :]
    start = states + (seat * S.heads + head) * (S.dim * S.size)
    return start + offset * S.size + slot, (offset < S.dim) & (slot < S.size)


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
    head, lane = tl.program_id(0), tl.arange(0, BLOCK_T)
    rate, skip = tl.load(a + head), tl.load(d + head)
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    kept, held = _state(states, seat, head, S)
    state = tl.load(kept, held & (position > 0), 0.0).to(tl.float32)
    step_places, places = _waiting(recent, steps, seat, head, S)
    if position % S.deferred:
        waited = tl.load(step_places, tl.arange(0, PLACES) < position % S.deferred, 0.0)
        old_x, old_b = _load(_x(places, waited > 0, head, S)), _load(_b(places, waited > 0, head, S))
        state = _fold(state, *_remains(waited, rate), old_x, old_b)
    for start in range(0, length, BLOCK_T):
        token, there = first + start + lane, start + lane < length
        rows = convolved + token * (S.heads * S.dim + 2 * S.groups * S.size)
        x, gate = _load(_x(rows, there, head, S)), _load(_x(projected + token * S.stride, there, head, S))
        b, c = _load(_b(rows, there, head, S)), _load(_b(rows + S.groups * S.size, there, head, S))
        step = _step(projected, dt_bias, token, head, there, S)
        decay = tl.cumsum(step, 0) * rate
        fade = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0)) * step[None, :]
        within = tl.where(lane[:, None] >= lane[None, :], tl.dot(c, tl.trans(b), input_precision="ieee") * fade, 0)
        y = tl.dot(c, tl.trans(state.to(x.dtype)), input_precision="ieee") * tl.exp(decay)[:, None]
        y = tl.dot(within.to(x.dtype), x, y, input_precision="ieee")
        _store(_x(mixed + token * (S.heads * S.dim), there, head, S), gated(y + x * skip, gate))
        state = _fold(state, *_remains(step, rate), x, b)
    tl.debug_barrier()
    _store((kept, held), state)
    tl.store(step_places, 0.0, tl.arange(0, PLACES) < S.deferred - 1)


@triton.jit
def _scan_single(
    states: tl.tensor, recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, d: tl.tensor,
    dt_bias: tl.tensor, projected: tl.tensor, mixed: tl.tensor, spans: tl.tensor, S: tl.tuple, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """The token joins those that wait. The states of HEADS heads, all of one group, stream through the tensor cores.

    A product has at least eight columns, so each head's is made for all the heads, and it keeps its own column.
    """
    lead, column, lane = tl.program_id(0) * HEADS, tl.arange(0, max(HEADS, 8)), tl.arange(0, PLACES)
    heads, real = lead + column[:, None] % HEADS, column < HEADS
    rate, skip = tl.load(a + heads), tl.load(d + heads)
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    place, row = position % S.deferred, convolved + first * (S.heads * S.dim + 2 * S.groups * S.size)
    step_places, places = _waiting(recent, steps, seat, heads, S)
    own, waited = lane == place, tl.load(step_places, (lane < place)[None, :], 0.0)
    step = tl.where(own, _step(projected, dt_bias, first, heads, True, S), waited)  # [heads, places]
    rows, filled = tl.where(own, row, places), own | (tl.max(waited, 0) > 0)  # a gap may hold NaN
    b = _load(_b(rows, filled, lead, S))
    c = _load(_b(row + S.groups * S.size + column * 0, column >= 0, lead, S))
    own_x = _load(_x(row + column * S.dim, real, lead, S))
    gate = _load(_x(projected + first * S.stride + column * S.dim, real, lead, S))
    meetings = tl.sum(b.to(tl.float32) * _load(_b(row + S.groups * S.size + lane * 0, lane >= 0, lead, S)), 1)
    shares, fade = _remains(step, rate)
    weights = tl.trans((meetings * shares + tl.where(own, skip, 0.0)).to(b.dtype))

    tl.store(step_places, step, real[:, None] & own)
    own_place = recent + (seat * S.deferred + place) * (S.heads * S.dim + S.groups * S.size)
    _store(_x(own_place + column * S.dim, real, lead, S), own_x)
    if lead % (S.heads // S.groups) == 0:
        _store(_b(places, own, lead, S), b)

    PRECISION: tl.constexpr = "ieee" if b.dtype == tl.float32 else "tf32"
    reader = tl.trans(c.to(states.dtype.element_ty))
    carried = tl.zeros([S.block_d, column.shape[0]], tl.float32)
    joined = carried
    for index in range(HEADS):
        kept, held = _state(states, seat, lead + index, S)
        state, x = tl.load(kept, held & (position > 0), 0.0), _load(_x(rows, filled, lead + index, S))
        carried = tl.where(column == index, tl.dot(state, reader, input_precision=PRECISION), carried)
        joined = tl.where(column == index, tl.dot(tl.trans(x), weights, input_precision=PRECISION), joined)
    y = gated(tl.trans(carried) * fade + tl.trans(joined), gate)
    _store(_x(mixed + first * (S.heads * S.dim) + column * S.dim, real, lead, S), y)

    if (place == S.deferred - 1) | (position == 0):  # a first token only clears the state
        tl.debug_barrier()
        for index in tl.range(HEADS, num_stages=2):
            kept, held = _state(states, seat, lead + index, S)
            state, x = tl.load(kept, held & (position > 0), 0.0), _load(_x(rows, filled, lead + index, S))
            mine = (column == index)[:, None] & (place == S.deferred - 1)
            left = tl.sum(tl.where(mine, shares, 0.0), 0), tl.sum(tl.where(mine, fade, 0.0))
            _store((kept, held), _fold(state.to(tl.float32), *left, x, b))


def chunked_scan(
    scan: ChunkedScan, batch: Batch, states: Tensor,
    convolved: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, projected: Tensor, recent: Tensor, steps: Tensor,
) -> Tensor:  # fmt: skip
    mixed, heads = scan.like(convolved, a), len(a)
    blocks = (max(16, triton.next_power_of_2(size)) for size in (scan.head_dim, scan.size))
    sizes = heads, scan.head_dim, scan.size, scan.groups, projected.shape[1], scan.least_step, scan.most_step
    shape = Shape(*map(tl.constexpr, (*sizes, scan.deferred, *blocks)))
    if rows := len(batch.singles):
        taken = gcd(heads // scan.groups, MOST_HEADS if rows >= CROWD else 1)
        _scan_single[heads // taken, rows](
            states, recent, steps, convolved, a, d, dt_bias, projected, mixed, batch.singles, shape, taken,
            num_stages=3 if states.itemsize == 2 else 2, launch_pdl=OVERLAP,
        )  # fmt: skip
    if len(batch.chunks):
        tile = TILE if convolved.itemsize == 2 else 16  # FP32 products have no tensor cores, and are unrolled
        _scan_chunk[heads, len(batch.chunks)](
            states, recent, steps, convolved, a, d, dt_bias, projected, mixed, batch.chunks, shape, tile,
            num_stages=2, launch_pdl=OVERLAP,
        )  # fmt: skip
    return mixed
