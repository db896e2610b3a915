"""What a model family provides."""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import BaseModel
from torch import Tensor

from tidehorn.errors import TidehornError
from tidehorn.models.layers import Layers
from tidehorn.models.sharding import Shard, Sharding
from tidehorn.program import Spec

TOKENS = Spec.of(torch.int32, ())
Passes = dict[str, tuple[Callable[..., Tensor], list[Spec]]]
FAMILIES: dict[str, type["Family"]] = {}


class Family(BaseModel):
    """A subclass builds the checkpoints whose `model_type` is its name in lower case.

    The fields are the checkpoint's config. Their types refuse the values that the passes do not implement.
    """

    # Patterns of checkpoint tensors that may go unused.
    spare_weights: ClassVar[tuple[str, ...]] = ()

    vocab_size: int
    quantization_config: None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        FAMILIES[cls.__name__.lower()] = cls

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence can have, if the architecture sets a limit."""
        raise NotImplementedError

    def decode(self, layers: Layers, tokens: Tensor, positions: Tensor) -> Tensor:
        """Packed tokens [tokens] to the last layer's output [tokens, width]."""
        raise NotImplementedError

    def head(self, layers: Layers, x: Tensor) -> Tensor:
        """Rows of that output to logits. There may be more columns than `vocab_size`; they are ignored."""
        raise NotImplementedError

    def shard(self, shard: Shard) -> Sharding:
        """How tensor parallelism divides the layers."""
        raise TidehornError(f"{type(self).__name__} cannot be built with tp. Llama, ChatGLM and Mamba2 can.")

    def passes(self) -> Passes:
        """The passes other than the head, each with the shapes of its inputs after the variable dimension."""
        return {"decode": (self.decode, [TOKENS, TOKENS])}
