"""The GPU form of `LowRank`. Its products are so thin that cuBLAS would leave most of the GPU idle."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tidehorn.overlap import OVERLAP, follow

PROGRAMS, BLOCK_K = 128, 128


@triton.jit(do_not_specialize=["count"])
def _down(
    x: tl.tensor, a: tl.tensor, parts: tl.tensor, count: int,
    IN: tl.constexpr, RANKS: tl.constexpr, SHARE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes SHARE of the columns, for a block of tokens and of ranks."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rank, total = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :], tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    follow()
    for offset in range(0, SHARE, BLOCK_K):
        column = tl.program_id(2) * SHARE + offset + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + token * IN + column[None, :], (token < count) & (column[None, :] < IN), 0.0)
        weights = tl.load(a + rank * IN + column[:, None], (rank < RANKS) & (column[:, None] < IN), 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    tl.store(
        parts + (token * tl.num_programs(2) + tl.program_id(2)) * RANKS + rank, total, (token < count) & (rank < RANKS)
    )


@triton.jit
def _keep_own(
    parts: tl.tensor, adapters: tl.tensor, owners: tl.tensor, own: tl.tensor,
    RANKS: tl.constexpr, PARTS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the parts of a token's own ranks, and clears the rest."""
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = (tl.load(owners + rank, rank < RANKS) == tl.load(adapters + token // RUN)) & (rank < RANKS)
    total = tl.zeros([BLOCK], tl.float32)
    follow()
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (token * PARTS + part) * RANKS + rank, wanted, 0.0)
    tl.store(own + token * RANKS + rank, total.to(own.dtype.element_ty), rank < RANKS)


@triton.jit(do_not_specialize=["count"])
def _up(
    own: tl.tensor, b: tl.tensor, y: tl.tensor, count: int,
    OUT: tl.constexpr, RANKS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column, total = (
        tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :],
        tl.zeros([BLOCK_M, BLOCK_N], tl.float32),
    )
    place, live = y + token * OUT + column, (token < count) & (column < OUT)
    follow()
    before = tl.load(place, live)
    for start in range(0, RANKS, BLOCK_R):
        rank = start + tl.arange(0, BLOCK_R)
        inputs = tl.load(own + token * RANKS + rank[None, :], (token < count) & (rank[None, :] < RANKS), 0.0)
        weights = tl.load(b + column * RANKS + rank[:, None], (column < OUT) & (rank[:, None] < RANKS), 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    tl.store(place, before + total.to(before.dtype), live)


def add_low_rank(x: Tensor, y: Tensor, adapters: Tensor, a: Tensor, b: Tensor, owners: Tensor) -> Tensor:
    """In place, since nothing else reads `y`."""
    (ranks, width), count = a.shape, x.shape[:-1].numel()
    side = 64 if x.itemsize == 2 else 16  # FP32 products have no tensor cores, and are unrolled
    tiles = triton.cdiv(count, side), triton.cdiv(ranks, side)
    share = triton.cdiv(width, min(16, triton.cdiv(PROGRAMS, tiles[0] * tiles[1])) * BLOCK_K) * BLOCK_K
    splits = triton.cdiv(width, share)
    parts, own = x.new_empty(count, splits, ranks, dtype=torch.float32), x.new_empty(count, ranks)
    _down[*tiles, splits](
        x, a, parts, count, width, ranks, share, side, side, BLOCK_K, num_stages=3, launch_pdl=OVERLAP
    )
    _keep_own[count, triton.cdiv(ranks, 128)](
        parts, adapters, owners, own, ranks, splits, count // len(adapters), 128, num_warps=1, launch_pdl=OVERLAP
    )
    _up[triton.cdiv(len(b), 128), tiles[0]](
        own, b, y, count, len(b), ranks, side, 128, side, num_stages=2, launch_pdl=OVERLAP
    )
    return y
