"""The selective state-space recurrences of Mamba and Mamba2, with their gates.

    step  = softplus(dt + dt_bias)
    state = exp(step * A) * state + step * x * B
    y     = (state . C + D * x) * silu(gate)

A seat keeps the state, which is worked on in FP32. A sequence at position 0 ignores what it finds there.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tidehorn.mixers.base import TILE, Batch, Span, Stateful
from tidehorn.program import Spec, State


@dataclass(frozen=True)
class Scan(Stateful):
    state_dtype: str = field(default="float32", kw_only=True)

    def resume(self, states: Tensor, span: Span) -> Tensor:
        return states[span.seat].float() if span.position else torch.zeros_like(states[0], dtype=torch.float32)


@dataclass(frozen=True)
class SelectiveScan(Scan):
    """Mamba's, with A [size, channels] and a step for each channel.

    x and dt are [tokens, channels]. `selection` ends with B and C, and `projected` with the gate.
    """

    def like(self, x: Tensor, *others: Tensor) -> Tensor:
        return torch.empty_like(x)

    def state(self, page_size: int, x: Tensor, a: Tensor, *others: Tensor) -> State:
        return State(pool="seats", entry=Spec(dtype=self.state_dtype, shape=a.shape))

    def plain(
        self, batch: Batch, states: Tensor,
        x: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, dt: Tensor, selection: Tensor, projected: Tensor,
    ) -> Tensor:  # fmt: skip
        size, channels = a.shape
        b, c = selection[:, -2 * size :].float().chunk(2, 1)
        step, y = softplus(dt + dt_bias), x * d
        drive = step * x
        for span in batch.spans:
            state = self.resume(states, span)
            for token in range(span.token, span.token + span.length):
                state.mul_((step[token] * a).exp_()).addr_(b[token], drive[token])
                y[token].addmv_(state.T, c[token])
            states[span.seat] = state
        return (y * silu(projected[:, -channels:].float())).to(x.dtype)

    def tuned(self, batch: Batch, states: Tensor, *inputs: Tensor) -> Tensor:
        from tidehorn.mixers.scan_kernel import selective_scan

        return selective_scan(batch, states, *inputs)


@dataclass(frozen=True)
class ChunkedScan(Scan):
    """Mamba2's, with one A and one step for each head, which makes a run of tokens a few matrix products.

    `convolved` is x, then each group's B, then each group's C. `projected` starts with the gate and ends with dt.
    The result is FP32: before its norm it can overflow FP16.

    Decoding is bound by the state's traffic, so the GPU form writes it only every `deferred` tokens. Until then a
    token's x and B wait in `recent`, and its step in `steps`, at its position modulo `deferred`. A step of 0 is a gap.
    """

    head_dim: int
    size: int
    groups: int
    least_step: float
    most_step: float
    deferred: int = 1

    def like(self, convolved: Tensor, a: Tensor, *others: Tensor) -> Tensor:
        return convolved.new_empty(len(convolved), len(a) * self.head_dim, dtype=torch.float32)

    def state(self, page_size: int, convolved: Tensor, a: Tensor, *others: Tensor) -> State:
        return State(pool="seats", entry=Spec(dtype=self.state_dtype, shape=(len(a), self.head_dim, self.size)))

    def extras(self, entry: Spec, convolved: Tensor, a: Tensor, *others: Tensor) -> dict[str, Spec]:
        recent = Spec.of(convolved.dtype, (self.deferred, convolved.shape[1] - self.groups * self.size))
        return {"recent": recent, "steps": Spec.of(torch.float32, (len(a), self.deferred))}

    def plain(
        self, batch: Batch, states: Tensor,
        convolved: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, projected: Tensor, **waiting: Tensor,
    ) -> Tensor:  # fmt: skip
        heads, width = len(a), len(a) * self.head_dim
        # Heads lead from here on: x [heads, tokens, head_dim], B and C [heads, tokens, size], step [heads, tokens, 1].
        x = convolved[:, :width].float().unflatten(1, (heads, -1)).transpose(0, 1)
        grouped = convolved[:, width:].float().unflatten(1, (2, self.groups, -1))
        b, c = grouped.repeat_interleave(heads // self.groups, 2).permute(1, 2, 0, 3)
        step = softplus(projected[:, -heads:] + dt_bias).clamp(self.least_step, self.most_step).T[..., None]
        drive, y = step * x, x * d[:, None, None]
        for span in batch.spans:
            state = self.resume(states, span)
            for start in range(span.token, span.tokens.stop, TILE):
                run = slice(start, min(start + TILE, span.tokens.stop))
                decay = (step[:, run] * a[:, None, None]).cumsum(1)  # in logarithms, from the run's start
                within = ((decay - decay.mT).clamp(max=0).exp() * (c[:, run] @ b[:, run].mT)).tril()
                y[:, run] += within @ drive[:, run] + decay.exp() * (c[:, run] @ state.mT)
                state.mul_(decay[:, -1:].exp()).baddbmm_((drive[:, run] * (decay[:, -1:] - decay).exp()).mT, b[:, run])
            states[span.seat] = state
        return (y.transpose(0, 1).flatten(1) * silu(projected[:, :width].float())).contiguous()

    def tuned(self, batch: Batch, states: Tensor, *inputs: Tensor, **waiting: Tensor) -> Tensor:
        from tidehorn.mixers.chunked_scan_kernels import chunked_scan

        return chunked_scan(self, batch, states, *inputs, **waiting)
