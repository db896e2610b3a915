"""A traced model as it is stored in program.json: passes that alternate between blocks and mixers."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from tidehorn.decoding.window import Reach
from tidehorn.errors import readable

ADAPTED = "+lora"  # ends the name of a pass that also takes each token's adapter
EXTRA = ":"  # comes between the name of a mixer and that of a tensor which it keeps beside its state


class Spec(BaseModel, frozen=True):
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, dtype: torch.dtype, shape: Sequence[int]) -> "Spec":
        return cls(dtype=str(dtype).removeprefix("torch."), shape=tuple(shape))

    def empty(self, *leading: int, device: torch.device | str) -> torch.Tensor:
        return torch.empty((*leading, *self.shape), dtype=getattr(torch, self.dtype), device=device)

    def random(self, *leading: int, device: torch.device | str) -> torch.Tensor:
        """Small numbers or codes, or zeros if they are indices."""
        tensor = self.empty(*leading, device=device)
        if tensor.itemsize == 1:
            return tensor.copy_(torch.randint_like(tensor, -3, 4, dtype=torch.int8))
        return tensor.normal_(std=0.05) if tensor.is_floating_point() else tensor.zero_()


class Call(BaseModel):
    operator: str
    settings: dict[str, Any]
    inputs: list[str | None]
    output: str


class Block(BaseModel):
    """A pure function. Its inputs and outputs have one more, leading, dimension than their specs: the variable one."""

    inputs: dict[str, Spec]
    weights: dict[str, Spec]
    outputs: dict[str, Spec]
    calls: list[Call]


class BlockCall(BaseModel):
    block: str
    inputs: list[str]
    weights: list[str]
    outputs: list[str]


class Pass(BaseModel):
    inputs: list[str]
    stages: list[BlockCall | Call]
    output: str


class State(BaseModel, frozen=True):
    """A tensor that a mixer keeps, with one `entry` for each place in a pool."""

    pool: str  # "pages", "seats" or "sources"
    entry: Spec


class Program(BaseModel):
    passes: dict[str, Pass]  # "decode" and "head"; "encode" too for speech; and each but the head again with ADAPTED
    blocks: dict[str, Block]
    states: dict[str, State]
    reach: Reach = Reach()

    @classmethod
    def read(cls, folder: Path) -> "Program":
        with readable(path := folder / "program.json"):
            return cls.model_validate_json(path.read_bytes())

    def kept_in(self, pool: str) -> dict[str, State]:
        """The mixers' states there, in order and without their extras."""
        return {name: state for name, state in self.states.items() if state.pool == pool and EXTRA not in name}

    def write(self, folder: Path) -> None:
        (folder / "program.json").write_text(self.model_dump_json(), encoding="utf-8")


def bucket_for(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect_left(sizes, size)]
