"""What the ranks of a parallel model tell each other. Rank r has shard r % tp of pipeline stage r // tp."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from tidehorn.mixers.base import Mixer

STAGE: list[distributed.ProcessGroup] = []  # this process's, once it has joined


@dataclass(frozen=True)
class AllReduce(Mixer):
    """Adds up the shards' parts of a product, in place."""

    def plain(self, x: Tensor) -> Tensor:
        distributed.all_reduce(x, group=STAGE[0])
        return x


@dataclass(frozen=True)
class SharedNorm(Mixer):
    """An RMS norm over one of `groups`, which is `width` wide and spans several shards."""

    eps: float
    group: int
    groups: int
    width: int

    def plain(self, x: Tensor, weight: Tensor) -> Tensor:
        squares = x.new_zeros(len(x), self.groups, dtype=torch.float32)
        squares[:, self.group] = x.float().square().sum(1)
        mean = AllReduce().plain(squares)[:, self.group, None] / self.width
        return (x * (mean + self.eps).rsqrt() * weight).to(weight.dtype)


@dataclass(frozen=True)
class Send(Mixer):
    target: int

    def plain(self, x: Tensor) -> Tensor:
        distributed.send(x, self.target)
        return x


@dataclass(frozen=True)
class Receive(Mixer):
    """A row for each of the step's positions."""

    source: int
    width: int
    dtype: str

    def plain(self, positions: Tensor) -> Tensor:
        x = positions.new_empty(len(positions), self.width, dtype=getattr(torch, self.dtype))
        distributed.recv(x, self.source)
        return x
