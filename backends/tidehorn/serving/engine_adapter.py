"""Runs an engine on a thread of its own. Triton's `execute` only hands requests over to it."""

import asyncio
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nsmallest
from socket import socket
from threading import Thread
from time import monotonic
from typing import Any, Protocol

from tidehorn.decoding.decoder import Decoder
from tidehorn.device import Device
from tidehorn.errors import SUPERVISED, Cancelled, RequestError, Unavailable
from tidehorn.manifest import Manifest
from tidehorn.network import Network
from tidehorn.serving import drain
from tidehorn.serving.adapter import FINAL, Adapter, Arrays, failure
from tidehorn.serving.metrics import Metrics, gauges
from tidehorn.serving.tickets import Desk
from tidehorn.tally import Tally

# Seconds between checks for a client that has gone, and how many get one each time. A check costs what a piece does.
PULSE, PULSED = 0.4, 128
MOST_BYTES = 4 << 30  # of the inputs in the engine, which is three of the longest recordings
REMEMBERED_STOPS = 1024
# More than a full step makes and drops. With fewer they bring on full garbage collections, which outlast a step.
# Collections are then rare, so no cycle of references may hold a request's inputs.
STEP_OBJECTS = 10_000


@dataclass(eq=False)
class Call:
    request: Any
    sender: Any
    inputs: Arrays
    ticket: bytes
    ahead: int = 0  # calls in the engine when it came
    held: int = 0  # bytes of their inputs and its own
    task: asyncio.Task[None] = field(init=False)
    arrival: float = field(default_factory=monotonic)
    checked: float = field(default_factory=monotonic)  # when postprocessing last got its ticket
    sent: float = field(default_factory=monotonic)  # when it last had a chance to be checked

    @cached_property
    def size(self) -> int:
        return sum(sum(map(len, each.flat)) if each.dtype == object else each.nbytes for each in self.inputs.values())

    @property
    def direct(self) -> bool:
        """Whether it came straight from a client, and not through the ensemble."""
        return "JOB" not in self.inputs


class Engine(Protocol):
    decoder: Decoder
    tally: Tally


class EngineAdapter(Adapter):
    engine: Engine

    def load(self, args: dict[str, str]) -> None:
        manifest = Manifest.read(self.folder)
        self.streaming, self._most_calls = manifest.streaming, manifest.limits.max_queue_size
        self._metrics = Metrics(model=manifest.name, device=args["model_instance_device_id"])
        device = Device(f"cuda:{args['model_instance_device_id']}" if manifest.device == "cuda" else "cpu")
        self.start(Network(self.folder, device))
        gc.freeze()  # a full collection of all that loading made would pause decoding for a tenth of a second
        gc.set_threshold(STEP_OBJECTS)
        self.calls: dict[bytes, Call] = {}
        self._held, self._draining = 0, False
        # When each id was last stopped. A stop can overtake its request while that is being preprocessed.
        self._stops: dict[str, float] = {}
        # Sending takes about as long as a small step, so it is kept off the loop. One thread keeps responses in order.
        self._sending = ThreadPoolExecutor(1)
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(device.enter)
        self._desk = Desk(self._loop, self.cancel)
        self._watching = self._loop.create_task(self._watch())
        if line := drain.connect():
            self._drainer = self._loop.create_task(self._drain(line))
        self._thread = Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()

    def start(self, network: Network) -> None:
        raise NotImplementedError

    def waiting_windows(self) -> int:
        return 0

    async def answer(self, call: Call) -> dict[str, Any]:
        """The outputs of the last response. On a streaming model it may `send` others first."""
        raise NotImplementedError

    def send(self, call: Call, outputs: dict[str, Any], flags: int = 0) -> None:
        if not call.direct:  # postprocessing checks for a client that has gone only when it is given the ticket
            call.sent = monotonic()
            due = not flags and monotonic() - call.checked > PULSE
            outputs, call.checked = outputs | {"TICKET": [call.ticket * due]}, monotonic() if due else call.checked
        self._sending.submit(call.sender.send, self.response(**outputs), flags=flags)

    def cancel(self, ticket: bytes) -> None:
        if call := self.calls.get(ticket):
            self._loop.call_soon(call.task.cancel)  # by then the task has started, and so will answer

    def admit(self, call: Call, stop: bool, arrival: float) -> bool:
        """Whether there is work to do. A `stop` has none: it cancels the calls with its id, however full the engine."""
        name = call.request.request_id()
        if not stop:
            # A large request can be stamped after its stop. Its client's going tells it from one that reuses the id.
            if name in self._stops and (self._stops[name] >= arrival or call.sender.is_cancelled()):
                raise Cancelled
            if self._draining:
                raise Unavailable("the server is stopping")
            if call.ahead >= self._most_calls or call.held > MOST_BYTES:
                self.engine.tally.counts["refused_requests"] += 1
                limit = f"{MOST_BYTES >> 30} GiB of" if call.held > MOST_BYTES else self._most_calls
                raise Unavailable(f"the engine has its limit of {limit} requests; try again later")
            return True
        if not name:
            raise RequestError("a request with stop must have the id of the request that it cancels")
        self._stops.pop(name, None)
        self._stops[name] = arrival
        if len(self._stops) > REMEMBERED_STOPS:
            del self._stops[next(iter(self._stops))]
        for other in self.calls.values():
            if other is not call and other.request.request_id() == name:
                self.cancel(other.ticket)
        return False

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = Call(request, request.get_response_sender(), self.read(request), self._desk.issue())
            self._loop.call_soon_threadsafe(self._accept, call)

    def _accept(self, call: Call) -> None:
        call.ahead, call.task = len(self.calls), self._loop.create_task(self._serve(call))
        self.calls[call.ticket] = call
        call.held = self._held = self._held + call.size

    async def _serve(self, call: Call) -> None:
        try:
            self.send(call, await self.answer(call), FINAL)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):
                error = Unavailable("the model is being unloaded") if self._watching.cancelling() else Cancelled()
            self._sending.submit(call.sender.send, failure(error), flags=FINAL)
        finally:
            self._held -= self.calls.pop(call.ticket).size
            call.request = call.sender = None  # Triton cannot unload a model while a stray reference keeps these

    async def _watch(self) -> None:
        """Through an ensemble only postprocessing sees a cancellation, so it is sent an empty result to look at."""
        while True:
            await asyncio.sleep(PULSE)
            levels = gauges(self.engine.decoder, len(self.calls), self.waiting_windows())
            self._sending.submit(self._metrics.publish, levels, self.engine.tally.take())
            if (fault := self.engine.decoder.lasting_fault()) and SUPERVISED in os.environ:
                print(f"The engine is stopping, to be started again: {fault}", file=sys.stderr, flush=True)
                self._sending.submit(os._exit, 1)  # once the errors so far have gone out
            since = monotonic() - PULSE * max(1, len(self.calls) / PULSED)
            silent = (call for call in self.calls.values() if call.sent < since and (call.direct or self.streaming))
            for call in nsmallest(PULSED, silent, key=lambda call: call.sent):
                if call.direct:
                    call.sent = monotonic()
                    self._sending.submit(self._ask_triton, call.sender, call.ticket)
                else:
                    self.send(call, {"RESULT": [b""]})

    def _ask_triton(self, sender: Any, ticket: bytes) -> None:
        if sender.is_cancelled():
            self._loop.call_soon_threadsafe(self.cancel, ticket)

    async def _drain(self, line: socket) -> None:
        try:
            await self._loop.sock_recv(line, 1)
            self._draining = True
            if self.calls:
                await asyncio.wait([call.task for call in self.calls.values()], timeout=drain.GRACE_SECONDS)
            await self._cancel_all()
        finally:
            self._sending.submit(line.close)  # after the last responses

    def finalize(self) -> None:
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._sending.shutdown()
        self._desk.socket.close()
        del self._metrics

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.sleep(0)  # a call whose task is cancelled before it starts is never answered
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_default_executor()
