# mypy: disable-error-code="assignment, misc"
"""A norm, a product, an activation and a residual for one token, in one kernel and in every weight format."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tidehorn import quantised
from tidehorn.executors.dense_kernels import activated, normalise
from tidehorn.kernel_parts import COMPILED, TINY, encode, rounded, scale_of
from tidehorn.operators import Activation, Norm
from tidehorn.overlap import OVERLAP, follow

WARP_BYTES, PROGRAMS = 8192, 600  # the weights that one warp holds in registers, and how many programs fill a GPU
PACKED_WARPS = 2112  # for packed weights: as many as an H200 runs at once
GROUP = tl.constexpr(quantised.GROUP)
PACKED = {torch.int8: 4, torch.uint8: 8}  # codes in a 32-bit word
HIGH_NIBBLES = tl.constexpr(0xF0F0F0F0 - (1 << 32))
DOT_FOUR = tl.constexpr("{ .reg .b32 half; dp2a.lo.s32.s32 half, $2, $1, $4; dp2a.hi.s32.s32 $0, $3, $1, half; }")


@triton.jit
def _load_vector(vector: tl.tensor, IN: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr) -> Any:
    """[1, BLOCK], such that a thread holds the RUN columns whose weights it holds. One load would give it eight."""
    if RUN <= 8:
        column = tl.arange(0, BLOCK)[None, :]
        whole = tl.load(vector + column, column < IN, 0.0)
    else:
        SIZE: tl.constexpr = 16 * 8 // vector.dtype.element_ty.primitive_bitwidth
        start, pieces = tl.arange(0, BLOCK // RUN)[:, None] * RUN, ()
        for index in tl.static_range(RUN // SIZE):
            pieces += (tl.load(vector + start + index * SIZE + tl.arange(0, SIZE)[None, :], start < IN, 0.0),)
        for index in tl.static_range(0, 2 * RUN // SIZE - 2, 2):
            pieces += (
                tl.join(pieces[index], pieces[index + 1])
                .permute(0, 2, 1)
                .reshape(BLOCK // RUN, 2 * pieces[index].shape[1]),
            )
        whole = pieces[2 * RUN // SIZE - 2].reshape(1, BLOCK)
    return whole


@triton.jit
def _deal(x: tl.tensor, LEVELS: tl.constexpr) -> Any:
    """Deals the columns of x in turn to 2 ** LEVELS hands."""
    hands = (x,)
    for level in tl.static_range(LEVELS):
        evens, odds = (), ()
        for index in tl.static_range(1 << level):
            even, odd = hands[index].reshape(x.shape[0], x.shape[1] >> level + 1, 2).split()
            evens += (even,)
            odds += (odd,)
        hands = evens + odds
    return hands


@triton.jit
def _as_int16(vector: tl.tensor, LEVELS: tl.constexpr) -> Any:
    """Dealt hands whose low 16 bits are codes, and a scale for each round of the deal."""
    hands, peak, codes = _deal(vector, LEVELS), TINY, ()
    for index in tl.static_range(1 << LEVELS):
        peak = tl.maximum(peak, tl.abs(hands[index]), propagate_nan=tl.PropagateNan.ALL)  # an overflow must show
    for index in tl.static_range(1 << LEVELS):
        codes += (rounded(hands[index] * (32767 / peak)),)
    return codes, peak / 32767


@triton.jit
def _dot_four(total: tl.tensor, word: tl.tensor, x: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> Any:
    """Adds a word's four signed bytes times every STEP-th of x from FIRST, which the GPU does in two instructions."""
    if COMPILED:
        low = x[FIRST] & 0xFFFF | x[FIRST + STEP] << 16
        high = x[FIRST + 2 * STEP] & 0xFFFF | x[FIRST + 3 * STEP] << 16
        total = tl.inline_asm_elementwise(DOT_FOUR, "=r,r,r,r,r", [word, low, high, total], tl.int32, True, 1)
    else:
        for byte in tl.static_range(4):
            total += (word << 24 - 8 * byte >> 24) * (x[FIRST + byte * STEP] << 16 >> 16)
    return total


@triton.jit
def _multiply(weights: tl.tensor, scales: tl.tensor, vector: tl.tensor, PACK: tl.constexpr) -> Any:
    """Sums [rows]. Converting integer weights would take longer than reading them, so the vector is converted."""
    if PACK == 1:
        terms = (weights.to(tl.float16) if weights.dtype.is_fp8() else weights).to(tl.float32) * vector
    else:
        words = _deal(weights, 2)
        x, unit = _as_int16(vector, 3 + PACK // 4)
        total = tl.zeros_like(words[0])
        for index in tl.static_range(4):
            if PACK == 8:  # as the high half of a byte, a code is 16 times too large
                total = _dot_four(total, words[index] << 4 & HIGH_NIBBLES, x, 8 * index, 2)
                total = _dot_four(total, words[index] & HIGH_NIBBLES, x, 8 * index + 1, 2)
            else:
                total = _dot_four(total, words[index], x, 4 * index, 1)
        terms = total.to(tl.float32) * (unit / 16 * scales if PACK == 8 else unit)
    return tl.sum(terms, 1) * (1.0 if PACK == 8 else scales)


@triton.jit
def _fetch(
    weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, start: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, PACK: tl.constexpr, HALVES: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    """What ROWS outputs need. With two halves, each output's two rows come in turn."""
    lane, word = tl.arange(0, HALVES * ROWS), tl.arange(0, BLOCK // PACK)[None, :]
    row = lane // HALVES + lane % HALVES * OUT
    rows = start + lane // HALVES < OUT if OUT % ROWS else tl.full([HALVES * ROWS], True, tl.int1) & (start < OUT)
    live, begin = rows[:, None] & (word < IN // PACK), start.to(tl.int64)
    weight += begin * (IN // PACK)
    weights = tl.load(weight + row[:, None] * (IN // PACK) + word, live, 0.0, eviction_policy="evict_first")
    if PACK == 8:
        group = tl.arange(0, BLOCK // 32)[None, :] * 32 // GROUP  # of each thread's four words
        scales += begin * (IN // GROUP)
        sizes = tl.load(scales + row[:, None] * (IN // GROUP) + group, rows[:, None] & (group < IN // GROUP), 0.0)
    elif scales is not None:
        sizes = tl.load(scales + start + row, rows, 0.0)
    else:
        sizes = 1.0
    return weights, sizes, 0.0 if bias is None else tl.load(bias + start + row, rows, 0.0)


@triton.jit
def _vector_product(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    scales: tl.tensor, y: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, RMS: tl.constexpr, EPS: tl.constexpr, KIND: tl.constexpr, PACK: tl.constexpr,
    ROWS: tl.constexpr, TURNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """In each turn a program makes ROWS outputs from whole rows of weights, which it asks for a turn ahead."""
    HALVES: tl.constexpr = 2 if KIND == "swiglu" else 1
    RUN: tl.constexpr = 128 * PACK // weight.dtype.element_ty.primitive_bitwidth
    start = tl.program_id(0) * ROWS
    weights, sizes, addends = _fetch(weight, scales, bias, start, OUT, IN, PACK, HALVES, ROWS, BLOCK)
    if gain is not None:
        gains = _load_vector(gain, IN, BLOCK, RUN)
    if shift is not None:
        shifts = _load_vector(shift, IN, BLOCK, RUN)
    follow()
    vector = _load_vector(x, IN, BLOCK, RUN).to(tl.float32)
    if gain is not None:
        vector = normalise(vector, tl.arange(0, BLOCK)[None, :] < IN, IN, RMS, EPS) * gains
    if shift is not None:
        vector += shifts
    if weights.dtype.is_fp8():  # as in a batch, so that a token's result does not depend on having company
        size = scale_of(vector, weights.dtype)
        vector = encode(vector, size, weights.dtype).to(tl.float16) * size
    for turn in range(TURNS):
        row = start + tl.arange(0, ROWS)
        if residual is not None:
            carried = tl.load(residual + row, row < OUT, 0.0)
        start = tl.where(turn + 1 < TURNS, start + tl.num_programs(0) * ROWS, OUT)
        coming = _fetch(weight, scales, bias, start, OUT, IN, PACK, HALVES, ROWS, BLOCK)
        result = _multiply(weights, sizes, vector, PACK) + addends
        if HALVES == 2:
            gate, up = result.reshape(ROWS, 2).split()
        else:
            gate, up = result, result
        made = activated(gate, up, KIND)
        if residual is not None:
            made += carried
        tl.store(y + row, made.to(y.dtype.element_ty), row < OUT)
        weights, sizes, addends = coming


def vector_product(
    norm: Norm | None, activation: Activation | None,
    x: Tensor, gain: Tensor | None, shift: Tensor | None, residual: Tensor | None,
    weight: Tensor, bias: Tensor | None, scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """residual + activation(linear(norm(x))). Every part but the product may be left out."""
    kind, pack, width = activation.kind if activation else "", PACKED.get(weight.dtype, 1), x.shape[1]
    halves = 2 if kind == "swiglu" else 1
    outputs, block = len(weight) // halves, triton.next_power_of_2(width)
    y = next(like for like in (residual, gain, x) if like is not None).new_empty(1, outputs)
    row_bytes = halves * triton.next_power_of_2(weight[0].nbytes)
    warps = min(32, max(4, block // 2048))
    # Packed weights take many rows to pay for preparing the vector. So programs take turns, and hold two tiles.
    tile = WARP_BYTES * warps // 2 if pack > 1 else WARP_BYTES * 4
    rows = max(1, min(tile // row_bytes, triton.next_power_of_2(triton.cdiv(outputs, PROGRAMS))))
    turns = triton.cdiv(outputs, rows * (PACKED_WARPS // warps)) if pack > 1 else 1
    _vector_product[triton.cdiv(outputs, rows * turns),](
        x, gain, shift, residual, weight.view(torch.int32) if pack > 1 else weight, bias, scales, y,
        outputs, width, norm and norm.rms, norm and norm.eps, kind, pack, rows, turns, block,
        num_warps=warps, launch_pdl=OVERLAP,
    )  # fmt: skip
    return y
