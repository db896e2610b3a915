"""The GPU form of the rotary turn and the cache write. `cache.py` has the layout."""

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.kernel_parts import encode, scale_of
from tidehorn.mixers.cache import Cache
from tidehorn.overlap import OVERLAP, follow


@triton.jit
def _store(
    heads: tl.tensor, cache: tl.tensor, scales: tl.tensor, cells: tl.tensor, positions: tl.tensor, rotary: tl.tensor,
    queries: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_H heads of a token, which share its angles. Unturned queries stay where they are."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    head = (Q_HEADS if PAIRS == 0 else 0) + tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    live, cached = (
        (head < Q_HEADS + 2 * KV_HEADS) & (channel < DIM),
        (head >= Q_HEADS) & (head < Q_HEADS + 2 * KV_HEADS),
    )
    row = heads + (token * (Q_HEADS + 2 * KV_HEADS) + head) * DIM
    follow()
    cell = tl.load(cells + token).to(tl.int64)
    x = tl.load(row + channel, live, 0.0)
    if PAIRS > 0:
        # Each head loads the angles, which is quicker than threads passing them round.
        angles, turns = rotary + tl.load(positions + token) * (2 * PAIRS) + head * 0, channel < 2 * PAIRS
        if INTERLEAVED:
            pair = tl.arange(0, BLOCK_D // 2)[None, :]
            cos, sin = tl.load(angles + pair, pair < PAIRS, 1.0), tl.load(angles + PAIRS + pair, pair < PAIRS, 0.0)
            even, odd = x.reshape(BLOCK_H, BLOCK_D // 2, 2).split()
            turned = tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(BLOCK_H, BLOCK_D)
        else:
            cos, sin = (
                tl.load(angles + channel % PAIRS, turns, 1.0),
                tl.load(angles + PAIRS + channel % PAIRS, turns, 0.0),
            )
            partner = tl.load(row + (channel + PAIRS) % (2 * PAIRS), live & turns, 0.0)
            turned = x * cos + partner * tl.where(channel < PAIRS, -sin, sin)
        x = tl.where(head < Q_HEADS + KV_HEADS, turned.to(x.dtype), x)
        tl.store(queries + (token * Q_HEADS + head) * DIM + channel, x, live & (head < Q_HEADS))
    place = (cell // PAGE * (2 * KV_HEADS) + head - Q_HEADS) * PAGE + cell % PAGE
    if scales is not None:
        scale = scale_of(x.to(tl.float32), cache.dtype.element_ty)
        x = encode(x.to(tl.float32), scale, cache.dtype.element_ty)
        tl.store(scales + place, scale, cached)
    tl.store(cache + place * DIM + channel, x, live & cached)


def store(
    heads: Tensor,
    cache: Cache,
    cells: Tensor,
    positions: Tensor | None = None,
    rotary: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Turns [tokens, query + key + value heads, dim], writes keys and values to `cells`, and returns the queries."""
    count, total, dim = heads.shape
    kv_heads, page_size = cache.values.shape[2:4]
    q_heads = total - 2 * kv_heads
    queries = heads[:, :q_heads] if rotary is None else heads.new_empty(count, q_heads, dim)
    taken, block_h = (2 * kv_heads, min(64, triton.next_power_of_2(2 * kv_heads))) if rotary is None else (total, 16)
    _store[count, triton.cdiv(taken, block_h)](
        heads, *cache, cells, positions, rotary, None if rotary is None else queries,
        q_heads, kv_heads, dim, page_size, 0 if rotary is None else rotary.shape[2],
        interleaved, block_h, triton.next_power_of_2(dim), launch_pdl=OVERLAP,
    )  # fmt: skip
    return queries
