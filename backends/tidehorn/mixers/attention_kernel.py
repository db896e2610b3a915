"""The GPU form of attention to a cache. `attention.py` has the plain forms."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tidehorn.kernel_parts import scale_of, widen, widen_pairs
from tidehorn.mixers.base import TILE, Batch
from tidehorn.mixers.cache import Cache
from tidehorn.mixers.spans import read_span
from tidehorn.overlap import OVERLAP

# A few single tokens cannot fill the GPU, so their keys are split among up to MAX_SPLITS programs each.
PROGRAMS, MAX_SPLITS = 1024, 32
TOKENS = tl.constexpr(TILE)
LIFT = tl.constexpr(64.0)  # keeps a weight times its value's scale clear of FP16's underflow, and cannot overflow


@triton.jit
def _digits(q: tl.tensor) -> Any:
    """Queries as two INT8 digits in base 128, the high ones' rows above the low ones', and the worth of a unit."""
    unit = scale_of(q.to(tl.float32), tl.int8) / 128
    whole = (q * (1 / unit)).to(tl.int32)[None]
    digits = tl.where(tl.arange(0, 2)[:, None, None] == 0, whole >> 7, whole & 127).to(tl.int8)
    return digits.reshape(2 * q.shape[0], q.shape[1]), unit


@triton.jit
def _scores(q: tl.tensor, k: tl.tensor) -> Any:
    if q.dtype == tl.int8:
        both = tl.dot(q, tl.trans(k), out_dtype=tl.int32).reshape(2, q.shape[0] // 2, k.shape[0])
        score = tl.sum(both * tl.where(tl.arange(0, 2) == 0, 128, 1)[:, None, None], 0).to(tl.float32)
    else:
        score = tl.dot(q, widen(tl.trans(k), q.dtype), input_precision="ieee")
    return score


@triton.jit
def _attend(
    queries: tl.tensor, cache: tl.tensor, scales: tl.tensor, mixed: tl.tensor, spans: tl.tensor, pages: tl.tensor,
    partials: tl.tensor, arrivals: tl.tensor, near: tl.tensor, SINKS: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SINGLE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr,
    LEAST: tl.constexpr,
) -> None:  # fmt: skip
    """A program's BLOCK_M queries share their keys: a group's heads for a single, else one or two heads of a tile.

    Widening an INT8 cache for one token would take longer than reading it. So its keys meet `_digits` as they are, and
    its values are read in pairs, since the GPU can transpose only 16 bits at a time.
    """
    INTEGER: tl.constexpr = SINGLE and cache.dtype.element_ty == tl.int8
    PAIR: tl.constexpr = 2 if INTEGER else 1
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, length, position, _seat, source, page_list, _skipped = read_span(spans, tl.program_id(1))
    if length == 0:
        return
    lane = tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_D)[None, :]
    if SINGLE:
        kv_head = tl.program_id(0)
        head, offset, live = kv_head * GROUP + lane, lane * 0, lane < GROUP
    else:
        kv_head = tl.program_id(0) * (BLOCK_M // TOKENS) // GROUP
        head, offset = tl.program_id(0) * (BLOCK_M // TOKENS) + lane // TOKENS, lane % TOKENS
        live = offset < length
    used = live[:, None] & (channel < DIM)

    end = position + tl.minimum(length, TOKENS) if CAUSAL else PAGE
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0  # the pages before it may be gone
    begin = oldest // BLOCK_N * BLOCK_N
    share = tl.cdiv(tl.cdiv(end - begin, tl.num_programs(2)), LEAST) * LEAST
    splits = tl.cdiv(end - begin, share)
    if tl.program_id(2) >= splits:
        return
    low = begin + tl.program_id(2) * share
    high = tl.minimum(low + share, end)

    q = tl.load(queries + ((first + offset) * QUERY_STRIDE + head * DIM)[:, None] + channel, used, 0.0)
    # `peak` starts finite, so that a query that sees none of a block's keys gives weights of 0 and not NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    result = tl.zeros([BLOCK_M, BLOCK_D // PAIR], tl.float32)
    if INTEGER:
        q, unit = _digits(q)
        odds = result
    if SINKS > 0:  # the first split takes them in one more round, with their own queries
        near_q = tl.load(near + ((first + offset) * QUERY_STRIDE + head * DIM)[:, None] + channel, used, 0.0)
        if INTEGER:
            near_q, near_unit = _digits(near_q)
        low -= tl.where(tl.program_id(2) == 0, BLOCK_N, 0)
    for round_ in range(low, high, BLOCK_N):
        run, start = tl.arange(0, BLOCK_N), tl.where(round_ < begin, 0, round_) if SINKS > 0 else round_
        key = start + run
        there = (key < high) & (key >= oldest) if WINDOW > 0 else key < high
        if SINKS > 0:
            there = tl.where(round_ < begin, key < tl.minimum(end, SINKS), there & (key >= SINKS))
        visible = there[None, :]
        if CAUSAL and (WINDOW > 0 or not SINGLE):
            distance = (position + offset)[:, None] - key[None, :]
            visible = visible & (distance >= 0)
            if WINDOW > 0:
                visible = visible & ((distance < WINDOW) | (key < SINKS)[None, :])
        if CAUSAL and PAGE % BLOCK_N:
            entries = tl.load(pages + page_list + key // PAGE, there, 0).to(tl.int64)
            base, place = kv_head * PAGE, entries * (2 * KV_HEADS * PAGE) + key % PAGE
        else:  # the keys lie in one entry, which saves most of the work on their addresses
            entry = tl.load(pages + page_list + start // PAGE).to(tl.int64) if CAUSAL else source
            base, place = (entry * (2 * KV_HEADS) + kv_head) * PAGE + tl.multiple_of(start % PAGE, BLOCK_N), run
        k = tl.load(cache + base * DIM + (place[:, None] * DIM + channel), there[:, None] & (channel < DIM), 0.0)
        values, part = cache + (base + KV_HEADS * PAGE) * DIM, tl.arange(0, BLOCK_D // PAIR)[None, :]
        if INTEGER:
            values = values.to(tl.pointer_type(tl.int16))
        v = tl.load(values + (place[:, None] * (DIM // PAIR) + part), there[:, None] & (part < DIM // PAIR), 0.0)
        score = _scores(tl.where(round_ < begin, near_q, q) if SINKS > 0 else q, k)
        if INTEGER:
            score *= (tl.where(round_ < begin, near_unit, unit) if SINKS > 0 else unit) * SCALE
        else:
            score *= SCALE
        if scales is not None:
            score *= tl.load(scales + base + place, there, 0.0)[None, :]
        score = tl.where(visible, score, float("-inf"))
        higher = tl.maximum(peak, tl.max(score, 1))
        weight, fade = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weight, 1)
        if scales is not None:
            weight *= tl.load(scales + base + place + KV_HEADS * PAGE, there, 0.0)[None, :] * LIFT
        if INTEGER:
            even, odd = widen_pairs(v)
            result = tl.dot(weight.to(tl.float16), even, result * fade[:, None])
            odds = tl.dot(weight.to(tl.float16), odd, odds * fade[:, None])
        else:
            result = tl.dot(weight.to(q.dtype), widen(v, q.dtype), result * fade[:, None], input_precision="ieee")
        peak = higher
    if INTEGER:
        result = tl.interleave(result, odds)
    result = result / total[:, None] / (1 if scales is None else LIFT)
    target = mixed + (((first + offset) * HEADS + head) * DIM)[:, None] + channel
    if not SINGLE or splits == 1:
        tl.store(target, result.to(mixed.dtype.element_ty), used)
        return

    # Each split leaves its result and the log of its total weight. The last to arrive blends them, in a fixed order.
    WIDTH: tl.constexpr = DIM + 4
    slots = partials + (tl.program_id(1) * HEADS + head) * tl.num_programs(2) * WIDTH
    tl.store((slots + tl.program_id(2) * WIDTH)[:, None] + channel, result, used)
    tl.store(slots + tl.program_id(2) * WIDTH + DIM, peak + tl.log2(total), live)
    tl.debug_barrier()
    counter = arrivals + tl.program_id(1) * KV_HEADS + kv_head
    if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
        tl.store(counter, 0)
        # [splits, heads, channels], as many splits at a time as fit, since each round waits for memory.
        member = tl.arange(0, BLOCK_G)[None, :, None]
        own, wanted = tl.program_id(1) * HEADS + kv_head * GROUP + member, (member < GROUP) & (channel[None] < DIM)
        best = tl.full([1, BLOCK_G, 1], -1e30, tl.float32)
        mass = tl.zeros([1, BLOCK_G, 1], tl.float32)
        blend = tl.zeros([1, BLOCK_G, BLOCK_D], tl.float32)
        for some in range(0, splits, BLOCK_S):
            split = some + tl.arange(0, BLOCK_S)[:, None, None]
            slot = partials + (own * tl.num_programs(2) + split) * WIDTH
            level = tl.load(slot + DIM, (split < splits) & (member < GROUP), -1e30, cache_modifier=".cg")
            made = tl.load(slot + channel[None], (split < splits) & wanted, 0.0, cache_modifier=".cg")
            better = tl.maximum(best, tl.max(level, 0, keep_dims=True))
            old, new = tl.exp2(best - better), tl.exp2(level - better)
            blend = blend * old + tl.sum(made * new, 0, keep_dims=True)
            mass = mass * old + tl.sum(new, 0, keep_dims=True)
            best = better
        whole = mixed + (first * HEADS + kv_head * GROUP + member) * DIM + channel[None]
        tl.store(whole, (blend / mass).to(mixed.dtype.element_ty), wanted)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Counters of finished splits. Each launch leaves them at zero."""
    return torch.zeros(PROGRAMS, dtype=torch.int32, device=device)


class Tuning(NamedTuple):
    keys: int  # at a time
    warps: int
    stages: int  # where a page must be looked up first, it takes two to fetch one block ahead
    queries: int = 8  # at least
    share: int = 256  # the fewest keys that are worth a split, since blending splits takes time too


def _tune_singles(causal: bool, crowded: bool, integer: bool, keys: int) -> Tuning:
    """With programs to spare, small ones are faster, since each warp repeats the work on the scores."""
    if not causal:
        return Tuning(2 * keys, 2, 3) if crowded else Tuning(2 * keys, 4, 1, share=128)
    if crowded:
        return Tuning(32, 1, 5 if integer else 2)
    return Tuning(keys, 4, 3, queries=16 if integer else 8)


def attend(
    batch: Batch,
    cache: Cache,
    queries: Tensor,
    causal: bool,
    window: int = 0,
    sinks: int = 0,
    near: Tensor | None = None,
) -> Tensor:
    """Queries [tokens, heads, dim] against their sequences' pages if `causal`, else against their sources."""
    count, heads, dim = queries.shape
    kv_heads, page_size = cache.values.shape[2:4]
    mixed = queries.new_empty(count, heads * dim)
    block_d = max(32, triton.next_power_of_2(dim))
    scale = 1.4426950408889634 / dim**0.5  # the kernel works in powers of two
    rows = len(batch.singles)
    splits = max(1, min(MAX_SPLITS, PROGRAMS // max(1, rows * kv_heads)))
    partials = torch.empty(max(1, rows * heads * splits), dim + 4, dtype=torch.float32, device=queries.device)
    group = triton.next_power_of_2(heads // kv_heads)
    block_s = max(1, min(triton.next_power_of_2(splits), 4096 // (group * block_d)))
    keys = max(16, min(64, 16384 // (block_d * queries.itemsize)))  # three stages of keys and values fit in 99 KB
    alone = _tune_singles(causal, splits == 1 and queries.itemsize == 2, cache.values.dtype == torch.int8, keys)
    # A tile is quickest with keys that lie in one page, and with two heads to share them.
    paired = 2 if heads // kv_heads % 2 == 0 and block_d <= 128 and queries.itemsize == 2 else 1
    tiled = Tuning(min(keys, 32) if causal else keys, 4, 3)
    for spans, single, block_m, grid, tuning in (
        (batch.singles, True, max(alone.queries, group), (kv_heads, rows, splits), alone),
        (batch.tiles, False, TILE * paired, (heads // paired, len(batch.tiles), 1), tiled),
    ):
        if len(spans):
            _attend[grid](
                queries, *cache, mixed, spans, batch.pages, partials, _arrivals(queries.device), near, sinks,
                queries.stride(0), heads, kv_heads, dim, page_size,
                scale, causal, window, single, block_m, tuning.keys, block_d, group, block_s, tuning.share,
                num_warps=tuning.warps, num_stages=tuning.stages, launch_pdl=OVERLAP,
            )  # fmt: skip
    return mixed
