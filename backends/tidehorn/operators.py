"""The operators that model families are written in, and the per-token ones that blocks are made of.

A family calls operators on meta tensors, which records them. Serving replays the record, so the class names and fields
here and in `mixers` are part of the built format.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from tidehorn.program import Call

Record = tuple["Operator", tuple[Tensor | None, ...], Tensor]
RECORDS: ContextVar[list[Record]] = ContextVar("records")


@dataclass(frozen=True)
class Operator:
    """A subclass defines `plain`, which is the CPU path and the oracle, and may define `tuned` for the GPU."""

    registry: ClassVar[dict[str, type["Operator"]]] = {}

    def __init_subclass__(cls) -> None:
        Operator.registry[cls.__name__] = cls

    @staticmethod
    def of(call: Call) -> "Operator":
        return Operator.registry[call.operator](**call.settings)

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        output = self.like(*inputs)
        RECORDS.get().append((self, inputs, output))
        return output

    def like(self, *inputs: Any, **named: Any) -> Tensor:
        """A tensor with the result's shape and dtype."""
        return self.plain(*inputs)

    def plain(self, *inputs: Any, **named: Any) -> Tensor:
        raise NotImplementedError

    def tuned(self, *inputs: Any, **named: Any) -> Tensor:
        return self.plain(*inputs, **named)

    def exported(self, *inputs: Any, **named: Any) -> Tensor:
        """The form that is written as ONNX."""
        return self.plain(*inputs)


@dataclass(frozen=True)
class Embed(Operator):
    float32: bool = False

    def plain(self, ids: Tensor, table: Tensor) -> Tensor:
        rows = functional.embedding(ids, table)
        return rows.float() if self.float32 else rows


@dataclass(frozen=True)
class Add(Operator):
    def plain(self, x: Tensor, y: Tensor) -> Tensor:
        return (x.float() + y.float()).to(x.dtype)

    def tuned(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


@dataclass(frozen=True)
class Norm(Operator):
    """Layer or RMS norm, over each of `groups` equal parts of the width. The result has the weight's dtype."""

    rms: bool
    eps: float
    groups: int = 1
    spared: int = 0  # the last groups of an RMS norm, which are only multiplied by the weight

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.rms:
            parts = x.float().unflatten(-1, (self.groups, -1)) if self.groups > 1 else x.float()
            normed = parts / (parts.pow(2).mean(-1, keepdim=True) + self.eps).sqrt()  # as ONNX Runtime fuses it
            if self.spared:
                normed = torch.cat([normed[..., : -self.spared, :], parts[..., -self.spared :, :]], -2)
            return (weight.float() * (normed.flatten(-2) if self.groups > 1 else normed)).to(weight.dtype)
        shift = None if bias is None else bias.float()
        return functional.layer_norm(x.float(), weight.shape, weight.float(), shift, self.eps).to(weight.dtype)


def add_bias(product: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """In x's dtype. TensorRT reads casts on both sides of a product as 16-bit operands with FP32 accumulation. With
    the bias inside the casts and a GELU after them, TensorRT-RTX 1.6 gives wrong results."""
    return product.to(x.dtype) if bias is None else product.to(x.dtype) + bias


@dataclass(frozen=True)
class Linear(Operator):
    def plain(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return add_bias(x.float() @ weight.float().T, x, bias)

    def tuned(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)


@dataclass(frozen=True)
class LowRank(Operator):
    """Adds each token's adapter to y, the product of x. All adapters lie side by side in `a` and `b`, and `owners`
    says whose each rank is. `adapters` has one number for each token, or for each window of them."""

    def plain(self, x: Tensor, y: Tensor, adapters: Tensor, a: Tensor, b: Tensor, owners: Tensor) -> Tensor:
        own = adapters.reshape(-1, *[1] * (x.ndim - 1)) == owners
        return Add().plain(y, Linear().plain(torch.where(own, Linear().plain(x, a, None), 0), b, None))

    def tuned(self, *inputs: Tensor) -> Tensor:
        from tidehorn.executors.low_rank_kernels import add_low_rank

        return add_low_rank(*inputs)


@dataclass(frozen=True)
class Activation(Operator):
    kind: Literal["gelu", "swiglu"]  # swiglu takes the gate's half of the width first

    def plain(self, x: Tensor) -> Tensor:
        if self.kind == "gelu":
            return functional.gelu(x.float()).to(x.dtype)
        half = x.shape[-1] // 2
        return (functional.silu(x[..., :half].float()) * x[..., half:].float()).to(x.dtype)


@dataclass(frozen=True)
class Neighbours(Operator):
    """[windows, frames, width] to [windows, frames / stride, 3 * width], which makes a convolution a `Linear`."""

    stride: int

    def plain(self, x: Tensor) -> Tensor:
        frames = x.shape[1]
        padded = functional.pad(x, (0, 0, 1, 1))
        return torch.cat([padded[:, tap : tap + frames : self.stride] for tap in range(3)], dim=-1)
