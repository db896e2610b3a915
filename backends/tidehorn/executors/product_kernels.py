"""GPU forms of the quantised products, for several tokens. `quantised.py` has the formats."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from tidehorn import quantised
from tidehorn.executors.dense_kernels import Fp8Rows, activate
from tidehorn.kernel_parts import widen
from tidehorn.overlap import OVERLAP, follow

GROUP = tl.constexpr(quantised.GROUP)
FEW_TOKENS = 128  # with more, arithmetic is the limit, and it pays to expand the weights for cuBLAS
BLOCK_N, BLOCK_K = 64, 128


def fp8_product(x: Tensor | Fp8Rows, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    rows = x if isinstance(x, Fp8Rows) else activate(None, x, fp8=True)
    flat = rows.codes.flatten(0, -2)
    y = torch._scaled_mm(flat, codes.T, rows.scales, scales[None], bias, out_dtype=rows.dtype, use_fast_accum=True)
    return y.unflatten(0, rows.codes.shape[:-1])


@triton.jit
def _unpack(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, start: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
) -> Any:  # fmt: skip
    """Weights [rows, BLOCK_K], for `row` [rows, 1]. INT8 ones have yet to be scaled."""
    if codes.dtype.element_ty == tl.int8:
        column = start + tl.arange(0, BLOCK_K)[None, :]
        weights = widen(tl.load(codes + row * IN + column, (row < OUT) & (column < IN), 0), DTYPE)
    else:
        byte = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        group = start // GROUP + tl.arange(0, BLOCK_K // GROUP)[None, :]
        pairs = tl.load(codes + row * (IN // 2) + byte, (row < OUT) & (byte < IN // 2), 0).to(tl.int8, bitcast=True)
        sizes = tl.load(scales + row * (IN // GROUP) + group, (row < OUT) & (group < IN // GROUP), 0.0)
        levels = tl.join(widen(pairs << 4 >> 4, DTYPE), widen(pairs >> 4, DTYPE))
        weights = (levels.reshape(row.shape[0], BLOCK_K // GROUP, GROUP) * sizes[:, :, None]).reshape(
            row.shape[0], BLOCK_K
        )
    return weights


@triton.jit
def _expand(
    codes: tl.tensor, scales: tl.tensor, weight: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], tl.program_id(0) * BLOCK_K
    values = _unpack(codes, scales, row, start, OUT, IN, BLOCK_K, weight.dtype.element_ty)
    if codes.dtype.element_ty == tl.int8:
        values = (values * tl.load(scales + row, row < OUT)).to(values.dtype)
    follow()
    column = start + tl.arange(0, BLOCK_K)[None, :]
    tl.store(weight + row * IN + column, values, (row < OUT) & (column < IN))


@triton.jit(do_not_specialize=["count"])
def _part_product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, parts: tl.tensor, count: int,
    OUT: tl.constexpr, IN: tl.constexpr, SHARE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_N outputs over SHARE columns. The weights are the operand that stays in registers."""
    row, token = (
        tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None],
        tl.arange(0, BLOCK_M)[None, :],
    )
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    follow()
    for offset in range(0, SHARE, BLOCK_K):
        start = tl.program_id(1) * SHARE + offset
        column = start + tl.arange(0, BLOCK_K)[:, None]
        inputs = tl.load(x + token * IN + column, (token < count) & (column < IN), 0.0)
        total = tl.dot(_unpack(codes, scales, row, start, OUT, IN, BLOCK_K, inputs.dtype), inputs, total)
    if codes.dtype.element_ty == tl.int8:
        total *= tl.load(scales + row, row < OUT)
    tl.store(parts + (token * tl.num_programs(1) + tl.program_id(1)) * OUT + row, total, (token < count) & (row < OUT))


@triton.jit
def _add_parts(
    parts: tl.tensor, bias: tl.tensor, y: tl.tensor, OUT: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32) + (0.0 if bias is None else tl.load(bias + column, column < OUT))
    follow()
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (token * PARTS + part) * OUT + column, column < OUT)
    tl.store(y + token * OUT + column, total.to(y.dtype.element_ty), column < OUT)


def packed_product(x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    """For INT8 and INT4 weights."""
    outputs, width = len(codes), x.shape[-1]
    count = x.numel() // width
    if count > FEW_TOKENS:
        weight = x.new_empty(outputs, width)
        _expand[triton.cdiv(width, 512), triton.cdiv(outputs, 8)](
            codes, scales, weight, outputs, width, 8, 512, launch_pdl=OVERLAP
        )
        return linear(x, weight, bias)
    blocks, block_m = triton.cdiv(outputs, BLOCK_N), max(16, triton.next_power_of_2(count))
    wanted = max(
        1, min((1024 if block_m == 16 else 256) // blocks, width // (8 * block_m))
    )  # the parts must stay smaller than the weights
    share = triton.cdiv(width, wanted * BLOCK_K) * BLOCK_K
    parts = x.new_empty(count, triton.cdiv(width, share), outputs, dtype=torch.float32)
    _part_product[blocks, parts.shape[1]](
        x, codes, scales, parts, count, outputs, width, share, block_m, BLOCK_N, BLOCK_K,
        num_warps=4, num_stages=3, launch_pdl=OVERLAP,
    )  # fmt: skip
    y = x.new_empty(*x.shape[:-1], outputs)
    _add_parts[count, triton.cdiv(outputs, 512)](parts, bias, y, outputs, parts.shape[1], 512, launch_pdl=OVERLAP)
    return y
