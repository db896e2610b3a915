"""What a benchmark of one model consists of."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import torch

from benchmarks.checkpoints import random_model
from benchmarks.hardware import Ceilings
from tidehorn.network import Network
from tidehorn.program import Program
from tidehorn_client import AsyncClient


class Measure(NamedTuple):
    work: str
    unit: str


Figures = dict[Measure, float]


@dataclass
class Workload:
    loaded: ClassVar[Measure]
    rounds: ClassVar[int]  # batches of requests in a run under load
    geometry: dict[str, Any]
    device: str
    dtype: torch.dtype
    batch: int
    recording: Path | None = None
    features: bool = False
    adapters: int = 0  # of the build that is being timed
    extra: Figures = field(default_factory=dict)  # what `bare_load` measured on its way

    def make_peer(self) -> Any:
        """transformers' model. Its seed gives the same weights each time."""
        return random_model(self.device, self.dtype, **self.geometry)

    def write_checkpoint(self, peer: Any, folder: Path) -> None:
        raise NotImplementedError

    def logit_error(self, network: Network, peer: Any) -> float:
        """The worst relative error of a sequence's logits, decoded alone and in a full batch."""
        raise NotImplementedError

    async def time_ours(self, client: AsyncClient, model: str) -> Figures:
        raise NotImplementedError

    def bare_load(self, network: Network) -> Callable[[int], Coroutine[Any, Any, float]]:
        """A function that runs this many batches of the load with no server, and gives their rate."""
        raise NotImplementedError

    def time_transformers(self, compiled: bool) -> Figures:
        raise NotImplementedError

    def floor(self, program: Program, page_size: int, ceilings: Ceilings) -> Figures:
        raise NotImplementedError


async def time_requests(send: Callable[[int], Awaitable[object]], numbers: range, clients: int) -> float:
    """Seconds for `clients` callers, each of which sends its next request when its last is answered."""
    remaining = iter(numbers)

    async def caller() -> None:
        for number in remaining:
            await send(number)

    start = perf_counter()
    await asyncio.gather(*(caller() for _ in range(clients)))
    return perf_counter() - start
