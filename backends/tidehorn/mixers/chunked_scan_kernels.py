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

SINGLE_WARPS, CHUNK_WARPS = 4, 4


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
    block_r: Any


@triton.jit
def _step(projected: tl.tensor, dt_bias: tl.tensor, token: tl.tensor, there: tl.tensor, S: Shape) -> Any:
    raw = tl.load(projected + (token + 1) * S.stride - S.heads + tl.program_id(0), there, 0.0)
    step = softplus(raw + tl.load(dt_bias + tl.program_id(0)))
    return tl.where(there, tl.minimum(tl.maximum(step, S.least), S.most), 0.0)


@triton.jit
def _x(rows: tl.tensor, there: tl.tensor, S: Shape) -> Any:
    """Pointers to this head's channels in rows [tokens], and their mask."""
    offset = tl.arange(0, S.block_d)[None, :]
    return rows[:, None] + tl.program_id(0) * S.dim + offset, there[:, None] & (offset < S.dim)


@triton.jit
def _b(rows: tl.tensor, there: tl.tensor, S: Shape) -> Any:
    """The same for its group's B."""
    slot, group = tl.arange(0, S.block_n)[None, :], tl.program_id(0) // (S.heads // S.groups)
    return rows[:, None] + S.heads * S.dim + group * S.size + slot, there[:, None] & (slot < S.size)


@triton.jit
def _load(place: Any) -> Any:
    return tl.load(place[0], place[1], 0.0)


@triton.jit
def _state(states: tl.tensor, seat: tl.tensor, S: Shape) -> Any:
    offset, slot = tl.arange(0, S.block_d)[:, None], tl.arange(0, S.block_n)[None, :]
    head = states + (seat * S.heads + tl.program_id(0)) * (S.dim * S.size)
    return head + offset * S.size + slot, (offset < S.dim) & (slot < S.size)


@triton.jit
def _waiting(recent: tl.tensor, steps: tl.tensor, seat: tl.tensor, count: tl.tensor, S: Shape) -> Any:
    """The steps, x and B of the first `count` places. What a gap holds is not a number to rely on."""
    lane = tl.arange(0, S.block_r)
    step = tl.load(steps + (seat * S.heads + tl.program_id(0)) * S.deferred + lane, lane < count, 0.0)
    rows = recent + (seat * S.deferred + lane) * (S.heads * S.dim + S.groups * S.size)
    x, b = _load(_x(rows, lane < count, S)), _load(_b(rows, lane < count, S))
    return step, tl.where(step[:, None] > 0, x, 0.0).to(x.dtype), tl.where(step[:, None] > 0, b, 0.0).to(b.dtype)


@triton.jit
def _remains(step: tl.tensor, rate: tl.tensor) -> Any:
    """What is left after a run of tokens: of each one's drive, and of the state before them."""
    whole = tl.sum(step) * rate
    return step * tl.exp(whole - tl.cumsum(step, 0) * rate), tl.exp(whole)


@triton.jit
def _fold(state: tl.tensor, step: tl.tensor, x: tl.tensor, b: tl.tensor, rate: tl.tensor) -> Any:
    shares, fade = _remains(step, rate)
    return tl.dot(tl.trans((x * shares[:, None]).to(x.dtype)), b, state * fade, input_precision="ieee")


@triton.jit
def _scan_chunk(
    states: tl.tensor, recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, d: tl.tensor,
    dt_bias: tl.tensor, projected: tl.tensor, mixed: tl.tensor, spans: tl.tensor, S: Shape, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    rate, skip, lane = tl.load(a + tl.program_id(0)), tl.load(d + tl.program_id(0)), tl.arange(0, BLOCK_T)
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    kept, held = _state(states, seat, S)
    state = tl.load(kept, held & (position > 0), 0.0).to(tl.float32)
    if position % S.deferred:
        waited, old_x, old_b = _waiting(recent, steps, seat, position % S.deferred, S)
        state = _fold(state, waited, old_x, old_b, rate)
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
        state = _fold(state, step, x, b, rate)
    tl.debug_barrier()
    tl.store(kept, state.to(states.dtype.element_ty), held)
    place = tl.arange(0, S.block_r)
    tl.store(steps + (seat * S.heads + tl.program_id(0)) * S.deferred + place, 0.0, place < S.deferred - 1)


@triton.jit
def _scan_single(
    states: tl.tensor, recent: tl.tensor, steps: tl.tensor, convolved: tl.tensor, a: tl.tensor, d: tl.tensor,
    dt_bias: tl.tensor, projected: tl.tensor, mixed: tl.tensor, spans: tl.tensor, S: Shape,
) -> None:  # fmt: skip
    rate, skip = tl.load(a + tl.program_id(0)), tl.load(d + tl.program_id(0))
    first, length, position, seat, _source, _pages, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    kept, held = _state(states, seat, S)
    state = tl.load(kept, held & (position > 0), 0.0)
    token, there, count = first + tl.arange(0, 1), tl.full([1], True, tl.int1), position % S.deferred
    waited, old_x, old_b = _waiting(recent, steps, seat, count, S)
    row = convolved + token * (S.heads * S.dim + 2 * S.groups * S.size)
    x, b, c = _load(_x(row, there, S)), _load(_b(row, there, S)), _load(_b(row + S.groups * S.size, there, S))
    gate, step = _load(_x(projected + token * S.stride, there, S)), _step(projected, dt_bias, token, there, S)

    own, c = tl.arange(0, S.block_r) == count, c.to(tl.float32)
    run, run_x, run_b = tl.where(own, step, waited), tl.where(own[:, None], x, old_x), tl.where(own[:, None], b, old_b)
    shares, fade = _remains(run, rate)
    y = tl.sum(state * c, 1)[None, :] * fade + tl.sum(run_x * (tl.sum(run_b * c, 1) * shares)[:, None], 0, keep_dims=True)
    target, live = _x(mixed + token * (S.heads * S.dim), there, S)
    tl.store(target, gated(y + x * skip, gate), live)

    if count == S.deferred - 1:
        # Read again, from the cache, so that the usual path does not hold the state in the product's layout.
        folded = _fold(tl.load(kept, held & (position > 0), 0.0, volatile=True).to(tl.float32), run, run_x, run_b, rate)
        tl.debug_barrier()
        tl.store(kept, folded.to(states.dtype.element_ty), held)
    else:
        if position == 0:
            tl.store(kept, 0.0, held)
        place = seat * S.deferred + count + tl.arange(0, 1)
        x_at, x_live = _x(recent + place * (S.heads * S.dim + S.groups * S.size), there, S)
        b_at, b_live = _b(recent + place * (S.heads * S.dim + S.groups * S.size), there, S)
        tl.store(x_at, x, x_live)
        tl.store(b_at, b, b_live & (tl.program_id(0) % (S.heads // S.groups) == 0))
        tl.store(steps + (seat * S.heads + tl.program_id(0)) * S.deferred + count + tl.arange(0, 1), step)


def chunked_scan(
    scan: ChunkedScan, batch: Batch, states: Tensor,
    convolved: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, projected: Tensor,
    recent: Tensor | None = None, steps: Tensor | None = None,
) -> Tensor:  # fmt: skip
    mixed, heads = scan.like(convolved, a), len(a)
    blocks = (max(16, triton.next_power_of_2(size)) for size in (scan.head_dim, scan.size, scan.deferred))
    sizes = heads, scan.head_dim, scan.size, scan.groups, projected.shape[1], scan.least_step, scan.most_step
    shape = Shape(*map(tl.constexpr, (*sizes, scan.deferred, *blocks)))
    waiting = (recent, steps) if scan.deferred > 1 else (convolved, a)  # never touched, and there only for their types
    tensors = states, *waiting, convolved, a, d, dt_bias, projected, mixed
    if len(batch.singles):
        _scan_single[heads, len(batch.singles)](*tensors, batch.singles, shape, num_warps=SINGLE_WARPS, launch_pdl=OVERLAP)
    if len(batch.chunks):
        tile = TILE if convolved.itemsize == 2 else 16  # FP32 products have no tensor cores, and are unrolled
        _scan_chunk[heads, len(batch.chunks)](
            *tensors, batch.chunks, shape, tile, num_warps=CHUNK_WARPS, num_stages=2, launch_pdl=OVERLAP
        )
    return mixed
