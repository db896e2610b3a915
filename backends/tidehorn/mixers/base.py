"""What every mixer is, and how it learns which tokens of a step belong to which sequence."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from tidehorn.operators import Operator
from tidehorn.program import Spec, State

TILE = 64  # tokens of a chunk that one kernel program takes


class Span(NamedTuple):
    """A run of one sequence's tokens in a step. On the device it is a row of int32, all zeros for padding."""

    token: int  # index of its first token in the step
    length: int  # tokens from there to the end of the sequence's share of the step
    position: int  # of its first token in the sequence
    seat: int
    source: int  # the encoder output that the sequence attends to
    pages: int  # where the sequence's page list starts in `Batch.pages`
    skipped: int = 0  # for a tile, how many tokens of its chunk come before it

    @property
    def tokens(self) -> slice:
        return slice(self.token, self.token + self.length)


@dataclass(frozen=True, eq=False)
class Batch:
    """The layout of a step. The bucket fixes its sizes and the device reads its contents, so it can be graphed.

    A sequence adds one token (a single) or several (a chunk). `tiles` lists the chunks again, cut every `TILE` tokens.
    """

    positions: Tensor  # [tokens]
    cells: Tensor  # [tokens]: page * page_size + offset, where the token's keys and values go
    singles: Tensor  # [rows, Span]
    chunks: Tensor  # [rows, Span]
    tiles: Tensor  # [rows, Span]
    pages: Tensor  # the sequences' page lists, end to end

    @cached_property
    def spans(self) -> list[Span]:
        """Every single and chunk, for plain forms."""
        return [Span(*row) for row in self.singles.tolist() + self.chunks.tolist() if row[1]]


@dataclass(frozen=True)
class Mixer(Operator):
    pass


@dataclass(frozen=True)
class Stateful(Mixer):
    """Its plain and tuned forms take the batch and its state before their inputs. Mixers share a state by name."""

    name: str

    def state(self, page_size: int, *inputs: Any, **named: Any) -> State:
        raise NotImplementedError

    def extras(self, entry: Spec, *inputs: Any, **named: Any) -> dict[str, Spec]:
        """More entries to keep beside each `entry` of the state. The forms take their tensors by these names."""
        return {}
