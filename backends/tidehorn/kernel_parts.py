"""Arithmetic that several kernels share. `quantised.py` has the plain forms of the 8-bit codes."""

from typing import Any

import torch
import triton
import triton.language as tl

from tidehorn import quantised

TINY = tl.constexpr(quantised.TINY)
INT8_TOP, FP8_TOP = tl.constexpr(quantised.TOPS[torch.int8]), tl.constexpr(quantised.TOPS[quantised.FP8])
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
# A byte plus 128 goes into the low bits of FP16's 1024, and then 1152 comes off.
INT8_TO_FP16 = """{
    .reg .b32 bytes, excess;
    xor.b32 bytes, $2, 0x80808080;
    mov.b32 excess, 0x64806480;
    prmt.b32 $0, bytes, 0x64646464, 0x4%d40;
    prmt.b32 $1, bytes, 0x64646464, 0x434%d;
    sub.f16x2 $0, $0, excess;
    sub.f16x2 $1, $1, excess;
}"""
IN_ORDER, EVENS_AND_ODDS = tl.constexpr(INT8_TO_FP16 % (1, 2)), tl.constexpr(INT8_TO_FP16 % (2, 1))


@triton.jit
def silu(x: tl.tensor) -> Any:
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # half the instructions of a division
    return x * root * root


@triton.jit
def scale_of(x: tl.tensor, CODES: tl.constexpr) -> Any:
    """FP32 [rows, width] to [rows, 1]."""
    return tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), TINY) / (INT8_TOP if tl.int8 == CODES else FP8_TOP)


@triton.jit
def rounded(x: tl.tensor) -> Any:
    """INT32 whose low 22 bits are the nearest integer. Adding 1.5 * 2**23 is quicker than a conversion."""
    return tl.cast(x + 12582912.0, tl.int32, bitcast=True)


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, CODES: tl.constexpr) -> Any:
    x *= 1 / scale
    if tl.int8 == CODES:
        x = rounded(x)
    elif not COMPILED:  # the interpreter's own rounding drops a carry
        x = ((x.to(tl.int32, bitcast=True) + (1 << 19)) >> 20 << 20).to(tl.float32, bitcast=True)
    return x.to(CODES)


@triton.jit
def widen(codes: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """`codes.to(DTYPE)`. The GPU's own conversion of integers is slower than its memory."""
    if COMPILED and codes.dtype == tl.int8 and tl.float16 == DTYPE:
        result = tl.inline_asm_elementwise(IN_ORDER, "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4)
    else:
        result = codes.to(DTYPE)
    return result


@triton.jit
def widen_pairs(pairs: tl.tensor) -> Any:
    """The first and the second INT8 code of each INT16, in FP16."""
    if COMPILED:
        both = tl.inline_asm_elementwise(EVENS_AND_ODDS, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
    else:
        both = pairs.to(tl.int8).to(tl.float16), (pairs >> 8).to(tl.float16)
    return both
