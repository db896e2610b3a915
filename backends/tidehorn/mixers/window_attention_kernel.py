"""Hopper's form of `WindowAttention`. With heads as narrow as Whisper's, it is quicker there than cuDNN's."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tidehorn.overlap import OVERLAP, follow

DIM, QUERIES, KEYS = 64, 64, 128


def suits(qkv: Tensor, heads: int) -> bool:
    hopper = not qkv.is_cuda or torch.cuda.get_device_capability()[0] == 9
    return hopper and qkv.itemsize == 2 and qkv.shape[2] == 3 * heads * DIM


@triton.jit
def _block(source: tl.tensor_descriptor, frame: tl.tensor, PART: tl.constexpr) -> Any:
    """This window's and head's queries, keys or values from a frame on, and zeros beyond the window's end."""
    head = PART * tl.num_programs(1) + tl.program_id(1)
    block = source.load([tl.program_id(2), frame, head * source.block_shape[2]])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _take_in(q: tl.tensor, keys: tl.tensor_descriptor, start: tl.tensor, so_far: tl.tuple, LEFT: tl.constexpr) -> Any:
    """One round of the running softmax, in powers of two. If LEFT is not 0, only that many of its keys are real."""
    peak, total, result = so_far
    SCALE: tl.constexpr = 1.4426950408889634 / q.shape[1] ** 0.5
    score = tl.dot(q, tl.trans(_block(keys, start, 1)))
    if LEFT:
        score = tl.where(tl.arange(0, score.shape[1])[None, :] < LEFT, score, float("-inf"))
    higher = tl.maximum(peak, tl.max(score, 1) * SCALE)
    weight, fade = tl.exp2(score * SCALE - higher[:, None]), tl.exp2(peak - higher)
    total = total * fade + tl.sum(weight, 1)
    return higher, total, tl.dot(weight.to(q.dtype), _block(keys, start, 2), result * fade[:, None])


@triton.jit
def _attend_window(
    queries: tl.tensor_descriptor, keys: tl.tensor_descriptor, mixed: tl.tensor, FRAMES: tl.constexpr
) -> None:
    ROWS: tl.constexpr = queries.block_shape[1]
    STEP: tl.constexpr = keys.block_shape[1]
    follow()
    q = _block(queries, tl.program_id(0) * ROWS, 0)
    so_far = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros(q.shape, tl.float32)
    for start in range(0, FRAMES // STEP * STEP, STEP):
        so_far = _take_in(q, keys, start, so_far, 0)
    if FRAMES % STEP:
        so_far = _take_in(q, keys, FRAMES // STEP * STEP, so_far, FRAMES % STEP)
    frame = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = (tl.program_id(2) * FRAMES + frame) * tl.num_programs(1) + tl.program_id(1)
    result = so_far[2] * (1 / so_far[1])[:, None]
    tl.store(mixed + head * q.shape[1] + tl.arange(0, q.shape[1])[None, :], result.to(q.dtype), frame < FRAMES)


def attend_window(qkv: Tensor, heads: int) -> Tensor:
    windows, frames, _ = qkv.shape
    mixed = qkv.new_empty(windows, frames, heads * DIM)
    queries, keys = (TensorDescriptor.from_tensor(qkv, [1, rows, DIM]) for rows in (QUERIES, KEYS))
    _attend_window[triton.cdiv(frames, QUERIES), heads, windows](
        queries, keys, mixed, frames, num_stages=2, launch_pdl=OVERLAP
    )
    return mixed
