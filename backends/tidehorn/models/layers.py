"""The layers that families share. Using one both applies its operator and claims its weights from the checkpoint."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from tidehorn.errors import TidehornError
from tidehorn.operators import Linear, Norm

VOCAB_MULTIPLE = 64  # rows of logits that are not aligned put the head on a slow matrix product


class Tensors(Protocol):
    """A checkpoint's weights."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Tensor: ...


class Weight(NamedTuple):
    meta: Tensor
    make: Callable[[], Tensor]  # called when the weight is written, so that only one at a time is in memory


class Layers:
    def __init__(self, tensors: Tensors, dtype: torch.dtype, max_length: int) -> None:
        self.tensors, self.dtype, self.max_length = tensors, dtype, max_length
        self.weights: dict[str, Weight] = {}
        self._claimed: set[str] = set()

    def claim(self, name: str, *shape: int) -> Callable[[], Tensor]:
        """Checks that the checkpoint has this tensor, and returns its reader."""
        if name not in self.tensors.shapes:
            raise TidehornError(f"The checkpoint has no weight {name}")
        if self.tensors.shapes[name] != shape:
            raise TidehornError(f"Weight {name} has shape {self.tensors.shapes[name]}, but the config implies {shape}")
        self._claimed.add(name)
        return lambda: self.tensors.read(name)

    def check_all_claimed(self, spare: tuple[str, ...]) -> None:
        left = sorted(
            name
            for name in self.tensors.shapes
            if name not in self._claimed and not any(fnmatchcase(name, pattern) for pattern in spare)
        )
        if left:
            raise TidehornError(f"The config does not account for {len(left)} of the weights: {', '.join(left[:5])}")

    def define(
        self, name: str, shape: tuple[int, ...], make: Callable[[], Tensor], dtype: torch.dtype | None = None
    ) -> Tensor:
        """A weight of the built model. Defining a name again gives the same weight."""
        meta = torch.empty(shape, dtype=dtype or self.dtype, device="meta")
        return self.weights.setdefault(name, Weight(meta, make)).meta

    def name_of(self, weight: Tensor | None) -> str:
        return next(name for name, known in self.weights.items() if known.meta is weight)

    def take(self, name: str, *shape: int, float32: bool = False) -> Tensor:
        return self.define(name, shape, self.claim(name, *shape), torch.float32 if float32 else None)

    def vocabulary(self, name: str, size: int, width: int) -> Tensor:
        """An embedding table or an output head."""
        read, padding = self.claim(name, size, width), -size % VOCAB_MULTIPLE
        return self.define(name, (size + padding, width), lambda: pad(read(), (0, 0, 0, padding)))

    def norm(self, x: Tensor, name: str, eps: float, rms: bool = True, groups: int = 1) -> Tensor:
        bias = None if rms else self.take(f"{name}.bias", x.shape[-1])
        return Norm(rms, eps, groups)(x, self.take(f"{name}.weight", x.shape[-1]), bias)

    def linear(self, x: Tensor, widths: dict[str, int], bias: bool = False, unbiased: str = "") -> Tensor:
        """The projections named in `widths`, side by side, as one product. The one named `unbiased` has no bias."""
        name, total = "+".join(widths), sum(widths.values())
        parts = [self.claim(f"{part}.weight", width, x.shape[-1]) for part, width in widths.items()]
        weight = self.define(f"{name}.weight", (total, x.shape[-1]), lambda: torch.cat([read() for read in parts]))
        if not bias:
            return Linear()(x, weight, None)
        shifts = [
            torch.zeros(width).clone if part == unbiased else self.claim(f"{part}.bias", width)
            for part, width in widths.items()
        ]
        return Linear()(
            x, weight, self.define(f"{name}.bias", (total,), lambda: torch.cat([read() for read in shifts]))
        )
