"""The decoding loop, as a task that the coroutines of requests wait on."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from math import isfinite

from tidehorn.decoding.pool import Pool
from tidehorn.decoding.rules import Rule
from tidehorn.decoding.runner import Runner
from tidehorn.decoding.scheduler import Scheduler, Step
from tidehorn.decoding.sequence import Sequence
from tidehorn.device import Download
from tidehorn.errors import TidehornError
from tidehorn.network import Network

STUCK = "no token can be chosen: all are banned, the guide is too complex, or the model's dtype overflowed"


@dataclass
class _Wait:
    """For some sequences to end. `asyncio.gather` would take more turns of the loop, and a branch would miss a step."""

    left: int
    over: asyncio.Future[None]


class Decoder:
    def __init__(self, network: Network, rules: list[Rule]) -> None:
        limits, capacity = network.manifest.limits, network.capacity
        # Pages can be shared between requests only if they are all the state there is.
        reuse = all(state.pool == "pages" for state in network.program.states.values())
        self.recurrent = any(state.pool == "seats" for state in network.program.states.values())
        reach = network.program.reach
        self.scheduler = Scheduler(
            Pool(capacity.seats), Pool(capacity.pages), limits.page_size, limits.max_step_tokens, reuse,
            limits.max_batch_size, reach,
        )  # fmt: skip
        self.runner = Runner(network, rules)
        fits = reach.most_pages(limits.max_sequence_length, limits.page_size, limits.max_step_tokens) <= capacity.pages
        self.max_length = limits.max_sequence_length if fits else capacity.pages * limits.page_size
        self.max_prompt_length = min(limits.max_input_length, self.max_length - 1)
        self.max_beam_width = min(limits.max_beam_width, capacity.seats)
        self._branches, self._reserving = asyncio.Semaphore(capacity.seats), asyncio.Lock()
        self._ends: dict[Sequence, _Wait] = {}
        self._task: asyncio.Task[None] | None = None

    async def generate(self, *sequences: Sequence) -> None:
        """Decodes the sequences to their ends. Cancelling this frees what they hold."""
        wait = _Wait(len(sequences), asyncio.get_running_loop().create_future())
        for sequence in sequences:
            self.scheduler.add(sequence)
            self._ends[sequence] = wait
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        try:
            await wait.over
        finally:
            for sequence in sequences:
                del self._ends[sequence]
                self.scheduler.end(sequence, "cancelled")

    @asynccontextmanager
    async def reserved(self, seats: int) -> AsyncIterator[None]:
        """Lets no more sequences branch at once than there are seats, or they would keep evicting each other."""
        async with AsyncExitStack() as held:
            async with self._reserving:
                for _ in range(seats):
                    await held.enter_async_context(self._branches)
            yield

    def lasting_fault(self) -> str:
        """Why no step can ever succeed again, if that is so."""
        return self.runner.followers.fault or self.runner.device.fault()

    async def _run(self) -> None:
        """Keeps one step in flight while it waits for the one before, until there is nothing left to decode."""
        previous = None
        while previous or self._ends:
            step = self.scheduler.schedule()
            current = None
            if step.tokens:
                with self._guarding(step):
                    self.runner.start(step)
                    if previous and any(sequence.guide for sequence in step.special):
                        await self._finish(*previous)  # while the device works on this step's logits
                        previous = None
                    current = step, self.runner.choose(step)
            if previous:
                await self._finish(*previous)
            previous = current
            await asyncio.sleep(0)

    @contextmanager
    def _guarding(self, step: Step) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exception(error)
            self._fail((row.sequence for row in step.rows), f"a decoding step failed: {error}")

    async def _finish(self, step: Step, download: Download) -> None:
        results = []
        with self._guarding(step):
            arrived = await download.arrive()
            self.runner.followers.check()
            results = arrived.tolist()
        stuck = (row.sequence for row, result in zip(step.choosing, results) if not isfinite(result[1]))
        self._fail((sequence for sequence in stuck if not sequence.drafted), STUCK)  # a wrong draft may lead anywhere
        for sequence in self.scheduler.finish(step, results):
            try:
                if sequence.listener and sequence.listener(sequence):
                    self.scheduler.end(sequence, "stop")
            except Exception as error:
                self._fail([sequence], f"its output could not be passed on: {error}")
            if sequence.finish_reason and not (wait := self._ends[sequence]).over.done():
                wait.left -= 1
                if not wait.left:
                    wait.over.set_result(None)

    def _fail(self, sequences: Iterable[Sequence], message: str) -> None:
        for sequence in sequences:
            if not sequence.finish_reason and not self._ends[sequence].over.done():
                self._ends[sequence].over.set_exception(TidehornError(message))
            self.scheduler.end(sequence, "error")
