# mypy: disable-error-code="assignment, misc"
"""A norm, a product, an activation and a residual for one token, in one kernel and in every weight format."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tidehorn import quantised
from tidehorn.executors.dense_kernels import activated, normalise
from tidehorn.kernel_parts import encode, scale_of
from tidehorn.operators import Activation, Norm
from tidehorn.overlap import OVERLAP, follow

WARP_BYTES, PROGRAMS = 8192, 600  # the weights that one warp holds in registers, and how many programs fill a GPU
GROUP = tl.constexpr(quantised.GROUP)
PACKED = {torch.int8: 4, torch.uint8: 8}  # codes in a 32-bit word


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
def _term(word: tl.tensor, x: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr) -> Any:
    """x times the code at BIT, times 2 ** -49. Masked out, a code is a subnormal FP32, so it needs no conversion."""
    SHIFT: tl.constexpr = 0 if BIT < 24 else 8
    code = (word >> SHIFT & (1 << BITS) - 1 << BIT - SHIFT).to(tl.float32, bitcast=True)
    return code * (x * 2.0 ** (100 + SHIFT - BIT))


@triton.jit
def _multiply(weights: tl.tensor, scales: tl.tensor, vector: tl.tensor, PACK: tl.constexpr) -> Any:
    """Sums [rows]."""
    if PACK == 1:
        terms = (weights.to(tl.float16) if weights.dtype.is_fp8() else weights).to(tl.float32) * vector
    else:
        BITS: tl.constexpr = 32 // PACK
        words, hands = _deal(weights ^ (-0x77777778 if PACK == 8 else -0x7F7F7F80), 2), _deal(vector, 3 + PACK // 4)
        total = hands[0]
        for index in tl.static_range(1, 4 * PACK):
            total += hands[index]
        # This takes off what made the codes unsigned.
        terms = tl.broadcast_to(total * -(2.0 ** (BITS - 1 - 49)), words[0].shape)
        for index in tl.static_range(4 * PACK):
            terms += _term(words[index // PACK], hands[index], index % PACK * BITS, BITS)
    if PACK == 8:
        terms *= scales
    sums = tl.sum(terms, 1) * (1.0 if PACK == 1 else 2.0**49)
    return sums if PACK == 8 else sums * scales


@triton.jit
def _fetch(
    weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, row: tl.tensor, rows: tl.tensor,
    IN: tl.constexpr, PACK: tl.constexpr, BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    word = tl.arange(0, BLOCK // PACK)[None, :]
    live = rows[:, None] & (word < IN // PACK)
    weights = tl.load(weight + row[:, None] * (IN // PACK) + word, live, 0.0, eviction_policy="evict_first")
    if PACK == 8:
        group = tl.arange(0, BLOCK // 32)[None, :] * 32 // GROUP  # of each thread's four words
        sizes = tl.load(scales + row[:, None] * (IN // GROUP) + group, rows[:, None] & (group < IN // GROUP), 0.0)
    elif scales is not None:
        sizes = tl.load(scales + row, rows, 0.0)
    else:
        sizes = 1.0
    return weights, sizes, 0.0 if bias is None else tl.load(bias + row, rows, 0.0)


@triton.jit
def _vector_product(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    scales: tl.tensor, y: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, RMS: tl.constexpr, EPS: tl.constexpr, KIND: tl.constexpr, PACK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program makes ROWS outputs from whole rows of weights, all of which it asks for before it waits."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    rows, columns = row < OUT if OUT % ROWS else tl.full([ROWS], True, tl.int1), column < IN
    RUN: tl.constexpr = 128 * PACK // weight.dtype.element_ty.primitive_bitwidth
    first, first_scales, first_bias = _fetch(weight, scales, bias, row, rows, IN, PACK, BLOCK)
    if KIND == "swiglu":
        second, second_scales, second_bias = _fetch(weight, scales, bias, row + OUT, rows, IN, PACK, BLOCK)
    if gain is not None:
        gains = _load_vector(gain, IN, BLOCK, RUN)
    if shift is not None:
        shifts = _load_vector(shift, IN, BLOCK, RUN)
    follow()
    vector = _load_vector(x, IN, BLOCK, RUN).to(tl.float32)
    if residual is not None:
        carried = tl.load(residual + row, rows, 0.0)
    if gain is not None:
        vector = normalise(vector, columns, IN, RMS, EPS) * gains
    if shift is not None:
        vector += shifts
    if first.dtype.is_fp8():  # as in a batch, so that a token's result does not depend on having company
        size = scale_of(vector, first.dtype)
        vector = encode(vector, size, first.dtype).to(tl.float16) * size
    result = _multiply(first, first_scales, vector, PACK) + first_bias
    up = _multiply(second, second_scales, vector, PACK) + second_bias if KIND == "swiglu" else result
    result = activated(result, up, KIND)
    if residual is not None:
        result += carried
    tl.store(y + row, result.to(y.dtype.element_ty), rows)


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
    tile = WARP_BYTES * (warps if pack > 1 else 4)  # packed weights need more rows to pay for preparing the vector
    rows = max(1, min(tile // row_bytes, triton.next_power_of_2(triton.cdiv(outputs, PROGRAMS))))
    _vector_product[triton.cdiv(outputs, rows),](
        x, gain, shift, residual, weight.view(torch.int32) if pack > 1 else weight, bias, scales, y,
        outputs, width, norm and norm.rms, norm and norm.eps, kind, pack, rows, block,
        num_warps=warps, launch_pdl=OVERLAP,
    )  # fmt: skip
    return y
