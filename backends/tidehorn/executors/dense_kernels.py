# mypy: disable-error-code="assignment, misc"
"""GPU forms of the per-token work between products. `operators.py` has the plain forms."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tidehorn.kernel_parts import encode, scale_of, silu
from tidehorn.operators import Activation, Norm
from tidehorn.overlap import OVERLAP, follow
from tidehorn.quantised import FP8

ROW_SHARE = 512  # values for each warp
MANY_ROWS = 2048  # from here on, twice as many are quicker


@triton.jit
def normalise(
    x: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, RMS: tl.constexpr, EPS: tl.constexpr
) -> Any:  # fmt: skip
    """Each row of `x`, which is zero where it is not `live`."""
    if not RMS:
        x = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)


@triton.jit
def activated(x: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> Any:
    if KIND == "gelu":
        # A fit to log2 of the normal distribution's tail. GELU is then within 5e-7, for a third of the work of `erf`.
        size = tl.minimum(tl.abs(x), 6.0)
        tail = (
            (((-0.00047331174 * size + 0.0070845705) * size - 0.051827406) * size - 0.45999243) * size - 1.1507879
        ) * size
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - size * tl.exp2(tail - 1.0000376)
    if KIND == "swiglu":
        x = silu(x) * up
    return x


@dataclass(frozen=True)
class Fp8Rows:
    """What a kernel hands to an FP8 product in place of a tensor."""

    codes: Tensor
    scales: Tensor  # [tokens, 1]
    dtype: torch.dtype  # of the values that they stand for


def _result(x: Tensor, width: int, dtype: torch.dtype, fp8: bool) -> tuple[Any, Tensor, Tensor | None]:
    """Room for a kernel's result, and its values and scales."""
    y = x.new_empty(*x.shape[:-1], width, dtype=FP8 if fp8 else dtype)
    if not fp8:
        return y, y, None
    scales = x.new_empty(y.numel() // width, 1, dtype=torch.float32)
    return Fp8Rows(y, scales, dtype), y, scales


@triton.jit
def _add_norm(
    x: tl.tensor, update: tl.tensor, gain: tl.tensor, shift: tl.tensor, total: tl.tensor, normed: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, SPARED: tl.constexpr, RMS: tl.constexpr, EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)[None, :]
    live, place = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    channel = tl.program_id(0) % GROUPS * WIDTH + column
    gains = tl.load(gain + channel, live, 0.0)
    follow()
    values = tl.load(x + place, live, 0.0)
    if update is not None:
        values = (values.to(tl.float32) + tl.load(update + place, live, 0.0)).to(values.dtype)
        tl.store(total + place, values, live)
    result = normalise(values.to(tl.float32), live, WIDTH, RMS, EPS)
    if SPARED:
        result = tl.where(tl.program_id(0) % GROUPS < GROUPS - SPARED, result, values)
    result *= gains
    if shift is not None:
        result += tl.load(shift + channel, live, 0.0)
    if scales is not None:
        scale = scale_of(result, normed.dtype.element_ty)
        tl.store(scales + tl.program_id(0) + tl.zeros([1, 1], tl.int32), scale)
        result = encode(result, scale, normed.dtype.element_ty)
    tl.store(normed + place, result.to(normed.dtype.element_ty), live)


def add_norm(
    norm: Norm, x: Tensor, update: Tensor | None, gain: Tensor, shift: Tensor | None, fp8: bool = False
) -> tuple[Any, Tensor]:
    """The norm of x + update, and that sum."""
    total = x if update is None else torch.empty_like(x)
    normed, *pointers = _result(x, x.shape[-1], gain.dtype, fp8)
    width = x.shape[-1] // norm.groups
    rows, block = x.numel() // width, triton.next_power_of_2(width)
    share = ROW_SHARE * (2 if rows >= MANY_ROWS else 1)
    _add_norm[rows,](
        x, update, gain, shift, total, *pointers, width, norm.groups, norm.spared, norm.rms, norm.eps, block,
        num_warps=min(16, max(1, block // share)), launch_pdl=OVERLAP,
    )  # fmt: skip
    return normed, total


@triton.jit
def _activation(
    x: tl.tensor, y: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes PARTS blocks of a row, which wastes less than one block of a power of two would."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    place = x + token * (2 * WIDTH if KIND == "swiglu" else WIDTH) + column
    follow()
    parts, peak = (), tl.zeros([1, BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        live = column + part * BLOCK < WIDTH
        values = tl.load(place + part * BLOCK, live, 0.0).to(tl.float32)
        up = tl.load(place + part * BLOCK + WIDTH, live, 0.0) if KIND == "swiglu" else values
        parts += (activated(values, up, KIND),)
        peak = tl.maximum(peak, tl.abs(parts[part]))
    if scales is not None:
        scale = scale_of(peak, y.dtype.element_ty)
        tl.store(scales + token + tl.zeros([1, 1], tl.int32), scale)
    for part in tl.static_range(PARTS):
        result = parts[part] if scales is None else encode(parts[part], scale, y.dtype.element_ty)
        tl.store(
            y + token * WIDTH + column + part * BLOCK, result.to(y.dtype.element_ty), column + part * BLOCK < WIDTH
        )


def activate(activation: Activation | None, x: Tensor, fp8: bool = False) -> Any:
    kind = activation.kind if activation else ""
    width = x.shape[-1] // (2 if kind == "swiglu" else 1)
    result, y, scales = _result(x, width, x.dtype, fp8)
    warps = min(16, triton.next_power_of_2(width // (4 * ROW_SHARE) + 1)) if fp8 else 2
    blocks = triton.cdiv(width, 512 * warps)  # a scale needs its whole row
    _activation[y.numel() // width, 1 if fp8 else blocks](
        x, y, scales, width, kind, 512 * warps, blocks if fp8 else 1, num_warps=warps, launch_pdl=OVERLAP
    )
    return result
