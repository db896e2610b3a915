"""Keys and values: [entries, 2 (keys, values), heads, length, head_dim]. An entry is a page, or an encoded window.

In 8 bits, each head of each token has a scale.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tidehorn.mixers.base import Stateful
from tidehorn.program import Spec
from tidehorn.quantised import CODES, encode_rows


@lru_cache(4)  # every layer of a step asks for the same
def rows_of(cells: Tensor, heads: int, length: int) -> Tensor:
    """[..., heads]: where each head of a cell is, in a cache seen as rows of head_dim."""
    firsts = (cells // length).long() * ((heads - 1) * length) + cells
    return firsts[..., None] + torch.arange(0, heads * length, length, device=cells.device)


class Cache(NamedTuple):
    values: Tensor
    scales: Tensor | None = None

    def write(self, cells: Tensor, kv: Tensor) -> None:
        """`kv` is [tokens, key + value heads, head_dim]. A cell is an entry times its length, plus an offset."""
        rows = rows_of(cells, kv.shape[1], self.values.shape[3])
        if self.scales is not None:
            kv, self.scales.view(-1)[rows] = encode_rows(kv, self.values.dtype)
        self.values.view(-1, kv.shape[2]).index_put_((rows,), kv)

    def read(self, cells: Tensor | int, dtype: torch.dtype) -> Tensor:
        """[2, heads, length, head_dim], for some cells or for one whole entry."""
        values, scales = self
        if isinstance(cells, int):
            values, scales = values[cells], None if scales is None else scales[cells]
        else:
            _, _, heads, length, dim = values.shape
            rows = rows_of.__wrapped__(cells, 2 * heads, length).T.flatten()
            values = values.view(-1, dim).index_select(0, rows).view(2, heads, -1, dim)
            scales = None if scales is None else scales.view(-1)[rows].view(2, heads, -1)
        return (values if scales is None else values.float().mul_(scales[..., None])).to(dtype)


@dataclass(frozen=True)
class Cached(Stateful):
    cache: str = field(default="", kw_only=True)  # "int8" or "fp8"; by default the model's dtype

    def entry(self, like: Tensor, heads: int, length: int, dim: int) -> Spec:
        return Spec.of(CODES.get(self.cache, like.dtype), (2, heads, length, dim))

    def extras(self, entry: Spec, *inputs: Any) -> dict[str, Spec]:
        return {"scales": Spec.of(torch.float32, entry.shape[:-1])} if self.cache else {}
