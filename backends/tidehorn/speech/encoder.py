"""Encodes windows in batches, into the pool that cross-attention reads."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

import numpy as np
import torch

from tidehorn.decoding.pool import Pool
from tidehorn.network import Network
from tidehorn.program import ADAPTED
from tidehorn.speech import WINDOW_SAMPLES
from tidehorn.speech.audio import Samples


class Encoder:
    def __init__(self, network: Network) -> None:
        self.network, self.device = network, network.device
        self.pool = Pool(network.capacity.sources)
        self._vacancies, self.waiting = asyncio.Semaphore(self.pool.size), 0
        # Batches save nothing on the CPU, where they would only hold up decoding.
        self._sizes = network.sizes("encode") if self.device.tuned else [1]
        self.batch = self._sizes[-1]
        self._samples = self.device.zeros(self.batch, WINDOW_SAMPLES, dtype=torch.int16)
        self._sources = self.device.zeros(self.batch, dtype=torch.int32)
        self._adapters = self.device.zeros(self.batch, dtype=torch.int32)
        self._queue: deque[tuple[Samples, tuple[int, int], asyncio.Future[None]]] = deque()
        self._task: asyncio.Task[None] | None = None
        for name in (name for name in network.program.passes if name.startswith("encode")):
            for size in reversed(self._sizes):
                self.device.prepare(self._encode, name, size)

    @asynccontextmanager
    async def encoded(
        self, samples: Samples, turn: AbstractAsyncContextManager[object], adapter: int = 0
    ) -> AsyncIterator[int]:
        """Gives the window's source, which any step launched from then on may attend to. It queues within `turn`."""
        async with AsyncExitStack() as held:
            async with turn:
                self.waiting += 1
                try:
                    await held.enter_async_context(self._vacancies)
                finally:
                    self.waiting -= 1
                [source] = self.pool.allocate(1)
                held.callback(self.pool.free, [source])
                launched = asyncio.get_running_loop().create_future()
                self._queue.append((samples, (source, adapter), launched))
                if not self._task or self._task.done():
                    self._task = asyncio.create_task(self._run())
                await launched
            yield source

    async def _run(self) -> None:
        """Launches a batch once the last is done. Windows gather meanwhile, and decoding steps get in between."""
        previous = None
        while queue := deque(window for window in self._queue if not window[2].done()):
            self._queue = queue
            size = max(size for size in self._sizes if size <= len(queue))
            windows, numbers, futures = zip(*(queue.popleft() for _ in range(size)))
            try:
                padded = self.device.staging(self._samples[:size])
                for row, window in zip(padded.numpy(), windows):
                    row[: len(window)], row[len(window) :] = window, 0
                self._samples[:size].copy_(padded, non_blocking=True)
                sources, adapters = np.array(numbers, np.int32).T.copy()
                self._sources[:size].copy_(self.device.stage(sources), non_blocking=True)
                self._adapters[:size].copy_(self.device.stage(adapters), non_blocking=True)
                self.device.launch(self._encode, "encode" + ADAPTED * bool(adapters.any()), size)
                download = self.device.download(self._sources)
                for future in futures:
                    future.set_result(None)
                # With a full batch waiting there is nothing to gather, so it is prepared while this one runs.
                await (previous if previous and len(queue) >= self.batch else download).arrive()
                previous = download
                await asyncio.sleep(0)  # on the CPU it has arrived already
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
        self._queue.clear()

    def _encode(self, name: str, size: int) -> None:
        self.network.run(name, None, self._samples[:size], self._sources[:size], self._adapters[:size])
