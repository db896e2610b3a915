"""A text model's embeddings. They stand outside the blocks, so that a prompt can bring some of its own."""

from dataclasses import dataclass

from torch import Tensor

from tidehorn.mixers.base import Mixer
from tidehorn.operators import Embed

EMBEDDINGS = "embeddings"


@dataclass(frozen=True)
class Lookup(Mixer):
    """A virtual token, which is negative, gets row 0 until its sequence's tap overwrites that."""

    float32: bool = False
    name: str = EMBEDDINGS

    def plain(self, ids: Tensor, table: Tensor) -> Tensor:
        return Embed(self.float32).plain(ids.clamp(min=0), table)
