"""The GPU form of `choice.choose`. It finds the top-k and top-p thresholds by bisection, where that sorts."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tidehorn.decoding import choice

GOLDEN, MIX_A, MIX_B = tl.constexpr(choice.GOLDEN), tl.constexpr(choice.MIX_A), tl.constexpr(choice.MIX_B)
WIDTH, INFINITY = tl.constexpr(choice.WIDTH), tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> Any:
    x = (x ^ x >> 16) * MIX_A
    x = (x ^ x >> 15) * MIX_B
    return x ^ x >> 16


@triton.jit
def _weigh(
    row: tl.tensor, cut: tl.tensor, peak: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """The weight of the logits at or above `cut`, the least of them, and the greatest of the rest.

    A logit weighs exp((logit - peak) * scale), so a scale of 0 counts them. Banned tokens weigh nothing.
    """
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], INFINITY, tl.float32)
    below = tl.full([BLOCK], -INFINITY, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -INFINITY).to(tl.float32)
        kept = (x >= cut) & (x > -INFINITY)
        weight += tl.where(kept, tl.exp((tl.where(kept, x, peak) - peak) * scale), 0.0)
        above = tl.minimum(above, tl.where(kept, x, INFINITY))
        below = tl.maximum(below, tl.where(kept, -INFINITY, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _threshold(
    row: tl.tensor, low: tl.tensor, peak: tl.tensor, scale: tl.tensor, goal: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    """The greatest logit, `low` at least, such that those from it upwards weigh `goal`. Each round drops a logit."""
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        weight, above, below = _weigh(row, tl.where(middle > low, middle, high), peak, scale, VOCAB, BLOCK)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _choose(
    logits: tl.tensor, indices: tl.tensor, settings: tl.tensor, tokens: tl.tensor, log_probs: tl.tensor,
    STRIDE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = logits + tl.program_id(0).to(tl.int64) * STRIDE
    numbers = settings + tl.program_id(0) * WIDTH
    temperature, top_k = tl.load(numbers).to(tl.float32), tl.load(numbers + 1).to(tl.float32)
    top_p = tl.load(numbers + 2).to(tl.float32)

    best = tl.full([BLOCK], -INFINITY, tl.float32)
    best_ids = tl.zeros([BLOCK], tl.int32)
    invalid = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -INFINITY).to(tl.float32)
        best_ids, best = tl.where(x > best, ids, best_ids), tl.where(x > best, x, best)
        invalid |= tl.where(x < INFINITY, 0, 1)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_ids, VOCAB - 1))
    total, low, _ = _weigh(row, -INFINITY, peak, 1.0, VOCAB, BLOCK)
    valid = (tl.max(invalid) == 0) & (peak > -INFINITY)

    if (temperature > 0) & valid:
        if top_k > 0:
            low = _threshold(row, low, peak, 0.0, top_k, VOCAB, BLOCK)
        if top_p < 1:
            kept, _least, _rest = _weigh(row, low, peak, 1 / temperature, VOCAB, BLOCK)
            low = _threshold(row, low, peak, 1 / temperature, top_p * kept, VOCAB, BLOCK)
        key = tl.load(numbers + 3).to(tl.int64).to(tl.uint32)
        stream = _mix(key + tl.load(indices + tl.program_id(0)).to(tl.uint32) * GOLDEN)
        best = tl.full([BLOCK], -INFINITY, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x = tl.load(row + ids, ids < VOCAB, -INFINITY).to(tl.float32)
            uniform = ((_mix(stream + ids.to(tl.uint32) * GOLDEN) >> 9).to(tl.float32) + 0.5) / (1 << 23)
            x = tl.where(x >= low, (x - peak) / temperature - tl.log(-tl.log(uniform)), -INFINITY)
            best_ids, best = tl.where(x > best, ids, best_ids), tl.where(x > best, x, best)
        token = tl.min(tl.where(best == tl.max(best), best_ids, VOCAB - 1))
    tl.store(tokens + tl.program_id(0), token)
    tl.store(log_probs + tl.program_id(0), tl.where(valid, tl.load(row + token) - peak - tl.log(total), float("nan")))


def choose(logits: Tensor, indices: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    tokens, log_probs = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows, dtype=torch.float32)
    block = min(8192, triton.next_power_of_2(vocab))
    _choose[rows,](logits, indices, settings, tokens, log_probs, logits.stride(0), vocab, block, num_warps=16)
    return tokens, log_probs
