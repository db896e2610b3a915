"""Runs an engine on a thread of its own. Triton's `execute` only hands requests over to it."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Thread
from time import monotonic
from typing import Any

from tidehorn.device import Device
from tidehorn.errors import Cancelled, RequestError, Unavailable
from tidehorn.manifest import Manifest
from tidehorn.network import Network
from tidehorn.serving.adapter import FINAL, Adapter, Arrays, failure
from tidehorn.serving.tickets import Desk

PULSE = 0.4  # seconds. A request that has been silent for this long is checked for a client that has gone.
REMEMBERED_STOPS = 1024


@dataclass(eq=False)
class Call:
    request: Any
    sender: Any
    inputs: Arrays
    ticket: bytes
    task: asyncio.Task[None] = field(init=False)
    checked: float = field(default_factory=monotonic)

    @property
    def direct(self) -> bool:
        """Whether it came straight from a client, and not through the ensemble."""
        return "JOB" not in self.inputs


class EngineAdapter(Adapter):
    def load(self, args: dict[str, str]) -> None:
        manifest = Manifest.read(self.folder)
        self.streaming = manifest.streaming
        device = Device(f"cuda:{args['model_instance_device_id']}" if manifest.device == "cuda" else "cpu")
        self.start(Network(self.folder, device))
        gc.freeze()  # a full collection of all that loading made would pause decoding for a tenth of a second
        self.calls: dict[bytes, Call] = {}
        # When each id was last stopped. A stop can overtake its request while that is being preprocessed.
        self._stops: dict[str, float] = {}
        # Sending takes about as long as a small step, so it is kept off the loop. One thread keeps responses in order.
        self._sending = ThreadPoolExecutor(1)
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(device.enter)
        self._desk = Desk(self._loop, self.cancel)
        self._watching = self._loop.create_task(self._watch())
        self._thread = Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()

    def start(self, network: Network) -> None:
        raise NotImplementedError

    async def answer(self, call: Call) -> dict[str, Any]:
        """The outputs of the last response. On a streaming model it may `send` others first."""
        raise NotImplementedError

    def send(self, call: Call, outputs: dict[str, Any], flags: int = 0) -> None:
        if not call.direct:
            outputs, call.checked = outputs | {"TICKET": [call.ticket]}, monotonic()
        self._sending.submit(call.sender.send, self.response(**outputs), flags=flags)

    def cancel(self, ticket: bytes) -> None:
        if call := self.calls.get(ticket):
            self._loop.call_soon(call.task.cancel)  # by then the task has started, and so will answer

    def obey_stops(self, call: Call, stop: bool, arrival: float) -> bool:
        """Cancels the calls with this one's id if it is a `stop`, and this one if a stop overtook it."""
        name = call.request.request_id()
        if not stop:
            if self._stops.get(name, 0) >= arrival:
                raise Cancelled
            return False
        if not name:
            raise RequestError("a request with stop must have the id of the request that it cancels")
        self._stops.pop(name, None)
        self._stops[name] = arrival
        if len(self._stops) > REMEMBERED_STOPS:
            del self._stops[next(iter(self._stops))]
        for other in self.calls.values():
            if other is not call and other.request.request_id() == name:
                self.cancel(other.ticket)
        return True

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = Call(request, request.get_response_sender(), self.read(request), self._desk.issue())
            self._loop.call_soon_threadsafe(self._accept, call)

    def _accept(self, call: Call) -> None:
        call.task = self._loop.create_task(self._serve(call))
        self.calls[call.ticket] = call

    async def _serve(self, call: Call) -> None:
        try:
            self.send(call, await self.answer(call), FINAL)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):
                error = Unavailable("the model is being unloaded") if self._watching.cancelling() else Cancelled()
            self._sending.submit(call.sender.send, failure(error), flags=FINAL)
        finally:
            del self.calls[call.ticket]

    async def _watch(self) -> None:
        """Through an ensemble only postprocessing sees a cancellation, so it is sent an empty result to look at."""
        while True:
            await asyncio.sleep(PULSE)
            now = monotonic()
            for call in self.calls.values():
                if now - call.checked > PULSE and call.direct:
                    self._sending.submit(self._ask_triton, call)
                elif now - call.checked > PULSE and self.streaming:
                    self.send(call, {"RESULT": [b""]})

    def _ask_triton(self, call: Call) -> None:
        if call.sender.is_cancelled():
            self._loop.call_soon_threadsafe(self.cancel, call.ticket)

    def finalize(self) -> None:
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._sending.shutdown()
        self._desk.socket.close()

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_default_executor()
