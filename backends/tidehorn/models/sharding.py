"""One shard of a tensor-parallel model is a narrower model, which reads its own slices of the checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tidehorn.errors import TidehornError
from tidehorn.models.layers import Tensors


class Shard(NamedTuple):
    number: int = 0
    count: int = 1  # type: ignore[assignment]

    def of(self, size: int, units: int) -> range:
        """Its part of `size` things that come in whole units. With too few units, neighbours have the same one."""
        first, end = (number * units // self.count for number in (self.number, self.number + 1))
        return range(first * size // units, max(end, first + 1) * size // units)

    def units(self, kind: str, heads: int, groups: int) -> int:
        """For heads that share their keys in groups: a shard takes whole groups, or an equal part of one."""
        if groups < self.count and (self.count % groups or heads % self.count):
            raise TidehornError(f"tp = {self.count} cannot divide {heads} {kind} heads in {groups} groups")
        return groups if groups >= self.count else heads


class Cut(NamedTuple):
    axis: int  # 0 divides a product's outputs. 1 divides its inputs, and the shards' results must then be added up.
    runs: list[tuple[int, int]]  # what lies side by side along it: the size and the units of each


class Sharding(NamedTuple):
    shard: Shard = Shard()
    config: dict[str, Any] = {}  # what changes in the family's  # noqa: RUF012
    cuts: dict[str, Cut] = {}  # by the end of a layer's or a weight's name  # noqa: RUF012
    norm_groups: int = 0  # set if the groups of a norm that is cut span several shards

    def cut(self, name: str) -> Cut | None:
        layer = name.removesuffix(".weight").removesuffix(".bias")
        return next((cut for end, cut in self.cuts.items() if layer.endswith(f".{end}")), None)

    def take(self, name: str, tensor: Tensor, axes: tuple[int, ...] = (0, 1)) -> Tensor:
        cut = self.cut(name)
        if not cut or cut.axis not in axes:
            return tensor
        if cut.axis >= tensor.ndim:  # a bias that must be added only once
            return tensor * (self.shard.number == 0)
        if tensor.shape[cut.axis] != sum(size for size, _ in cut.runs):
            raise TidehornError(f"Weight {name} has shape {tuple(tensor.shape)}, which the config does not imply")
        parts = zip(tensor.split([size for size, _ in cut.runs], cut.axis), (self.shard.of(*run) for run in cut.runs))
        return torch.cat([part.narrow(cut.axis, own.start, len(own)) for part, own in parts], cut.axis)


class ShardedTensors:
    def __init__(self, whole: Tensors, sharding: Sharding) -> None:
        self.whole, self.sharding = whole, sharding
        self.shapes: Mapping[str, tuple[int, ...]] = {
            name: tuple(sharding.take(name, torch.empty(shape, device="meta")).shape)
            for name, shape in whole.shapes.items()
        }

    def read(self, name: str) -> Tensor:
        return self.sharding.take(name, self.whole.read(name))
