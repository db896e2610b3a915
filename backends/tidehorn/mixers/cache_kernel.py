"""The GPU form of the rotary turn and the cache write. `cache.py` has the layout."""

import triton
import triton.language as tl
from torch import Tensor

from tidehorn.kernel_parts import encode, scale_of
from tidehorn.mixers.cache import Cache
from tidehorn.overlap import OVERLAP, follow


@triton.jit(do_not_specialize=["count"])
def _store(
    heads: tl.tensor, cache: tl.tensor, scales: tl.tensor, cells: tl.tensor, positions: tl.tensor, rotary: tl.tensor,
    queries: tl.tensor, count: int,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_T tokens of one head. Without rotation the queries stay where they are."""
    head = tl.program_id(1) + (Q_HEADS if PAIRS == 0 else 0)
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    live = (token < count) & (channel < DIM)
    row = heads + (token * (Q_HEADS + 2 * KV_HEADS) + head) * DIM
    follow()
    x = tl.load(row + channel, live, 0.0)
    cell = tl.load(cells + token, token < count, 0).to(tl.int64)
    if PAIRS > 0:
        if INTERLEAVED:
            pair, second, partner = channel // 2, channel % 2 == 1, channel ^ 1
        else:
            pair, second, partner = channel % PAIRS, channel >= PAIRS, (channel + PAIRS) % (2 * PAIRS)
        turns = live & (channel < 2 * PAIRS) & (head < Q_HEADS + KV_HEADS)
        angle = rotary + tl.load(positions + token, token < count, 0) * (2 * PAIRS) + pair
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + PAIRS, turns, 0.0)
        x = (x * cos + tl.load(row + partner, turns, 0.0) * tl.where(second, sin, -sin)).to(x.dtype)
        tl.store(queries + (token * Q_HEADS + head) * DIM + channel, x, live & (head < Q_HEADS))
    place = (cell // PAGE * (2 * KV_HEADS) + head - Q_HEADS) * PAGE + cell % PAGE
    if scales is not None:
        scale = scale_of(x.to(tl.float32), cache.dtype.element_ty)
        x = encode(x.to(tl.float32), scale, cache.dtype.element_ty)
        tl.store(scales + place, scale, (token < count) & (head >= Q_HEADS))
    tl.store(cache + place * DIM + channel, x, live & (head >= Q_HEADS))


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
    block_t = 16 if count < 1024 else 64
    _store[triton.cdiv(count, block_t), 2 * kv_heads if rotary is None else total](
        heads, *cache, cells, positions, rotary, None if rotary is None else queries, count,
        q_heads, kv_heads, dim, page_size, 0 if rotary is None else rotary.shape[2],
        interleaved, block_t, triton.next_power_of_2(dim), launch_pdl=OVERLAP,
    )  # fmt: skip
    return queries
