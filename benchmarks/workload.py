"""What a benchmark of one model consists of."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import torch

from benchmarks.checkpoints import random_model
from benchmarks.hardware import Ceilings
from tidehorn.manifest import Manifest
from tidehorn.network import Network
from tidehorn.program import Program
from tidehorn_client import AsyncClient


class Measure(NamedTuple):
    work: str
    unit: str


Figures = dict[Measure, float]
Load = Callable[[int], Coroutine[Any, Any, float]]  # runs this many batches, and gives their rate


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
    brief: bool = False  # only one request alone, and the load

    def make_peer(self) -> Any:
        """transformers' model. Its seed gives the same weights each time."""
        return random_model(self.device, self.dtype, **self.geometry)

    def write_checkpoint(self, peer: Any, folder: Path) -> None:
        raise NotImplementedError

    def logit_error(self, network: Network, peer: Any) -> float:
        """The worst relative error of a sequence's logits, decoded alone and in a full batch."""
        raise NotImplementedError

    async def time_ours(self, client: AsyncClient, manifest: Manifest) -> Figures:
        raise NotImplementedError

    def bare_load(self, network: Network) -> tuple[Load, Figures]:
        """The load with no server, and whatever else needs the engine itself to be measured."""
        raise NotImplementedError

    def time_transformers(self, compiled: bool) -> Figures:
        raise NotImplementedError

    def floor(self, program: Program, page_size: int, ceilings: Ceilings) -> Figures:
        raise NotImplementedError


async def time_requests(
    send: Callable[[int], Awaitable[object]], numbers: range, clients: int, stagger: float = 0
) -> float:
    """Seconds for `clients` callers, each of which sends its next request when its last is answered.

    They start `stagger` seconds apart. Otherwise this one process would make all their requests before it sent any.
    """
    remaining = iter(numbers)

    async def caller(place: int) -> None:
        await asyncio.sleep(place * stagger)
        for number in remaining:
            await send(number)

    gc.freeze()  # a full collection of what PyTorch and transformers import would stop every caller for 0.15 s
    start = perf_counter()
    await asyncio.gather(*map(caller, range(clients)))
    gc.unfreeze()
    return perf_counter() - start
