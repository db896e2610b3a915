"""The asynchronous client, and the blocking one that drives it."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import Any, Literal, Self, TypedDict, Unpack, get_args
from uuid import uuid4
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from tidehorn_client.errors import ServerError
from tidehorn_client.results import Completion, Segment, Transcript, Word
from tidehorn_client.transport import Arrays, Outputs, Transport, row

Audio = bytes | str | os.PathLike[str] | NDArray[np.floating[Any]]  # a file's content, its path, or 16 kHz mono samples
Prompt = str | Sequence[Mapping[str, str]]  # text to continue, or a chat's messages
KINDS = {"AUDIO": "speech", "text_input": "text"}  # of model, by an input that it has
DEFAULT_URL = "127.0.0.1:8001"
MAX_AUDIO_BYTES = 1 << 30  # the server's limit, which it can apply only once the upload is over


class SpeechOptions(TypedDict, total=False):
    language: str | None
    task: Literal["transcribe", "translate"] | None
    prompt: str | None
    text_prefix: str | None
    timestamps: Literal["none", "segment", "word"] | None
    beam_width: int | None
    temperature: float | None
    sequential: bool | None
    skip_silence: bool | None
    min_tokens: int | None
    max_tokens: int | None
    lora_name: str | None


class TextOptions(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int | None
    stop_words: list[str] | None
    bad_words: list[str] | None
    end_id: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    embedding_bias_words: list[str] | None
    embedding_bias_weights: list[float] | None
    beam_width: int | None
    length_penalty: float | None
    return_log_probs: bool | None
    lora_name: str | None
    guided_decoding_guide_type: Literal["json", "json_schema", "regex", "ebnf_grammar"] | None
    guided_decoding_guide: str | None
    num_draft_tokens: int | None


DTYPES = {int: np.int32, float: np.float32, list[float]: np.float32, bool: bool}  # the rest are strings


def _inputs(options: Any, known: type) -> Arrays:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    return {
        name: row(value, np.uint64 if name == "seed" else DTYPES.get(get_args(known.__annotations__[name])[0], object))
        for name, value in options.items()
        if value not in (None, [])
    }


def kind_of(config: dict[str, Any]) -> str | None:
    return next((KINDS[port["name"]] for port in config["input"] if port["name"] in KINDS), None)


class AsyncClient:
    """`url` is HOST:PORT for gRPC, or http://HOST:PORT. A call may leave out `model` if just one fits."""

    def __init__(self, url: str = DEFAULT_URL) -> None:
        self.url = url
        self._models: dict[str, str] = {}
        self._stops: set[asyncio.Task[None]] = set()

    @cached_property
    def _transport(self) -> Transport:
        """Each protocol's library is slow to load, so only one is."""
        scheme = self.url.rstrip("/").rpartition("://")[0]
        if scheme in ("http", "https"):
            from tidehorn_client.over_http import Http

            return Http(self.url)
        if scheme in ("", "grpc", "grpcs"):
            from tidehorn_client.over_grpc import Grpc

            return Grpc(self.url)
        raise ServerError(f"{self.url} is neither HOST:PORT nor a grpc, grpcs, http or https URL")

    async def configs(self) -> dict[str, dict[str, Any]]:
        """Triton's config of each ensemble that is ready."""
        return {own["name"]: own for own in await self._transport.configs() if own.get("platform") == "ensemble"}

    async def models(self, fresh: bool = False) -> dict[str, str]:
        """Whether each is for "speech" or "text". The server is asked once, unless `fresh`."""
        if fresh or not self._models:
            configs = (await self.configs()).items()
            self._models = {name: kind for name, config in configs if (kind := kind_of(config))}
        return self._models

    async def names(self, kind: str, fresh: bool = False) -> list[str]:
        return [name for name, own in (await self.models(fresh)).items() if own == kind]

    async def _only_model(self, kind: str) -> str:
        if len(names := await self.names(kind)) != 1:
            found = f"several: name one of {', '.join(names)}" if names else "none"
            raise ServerError(f"this needs a {kind} model, and the server has {found}")
        return names[0]

    async def transcribe(self, audio: Audio, model: str | None = None, **options: Unpack[SpeechOptions]) -> Transcript:
        parts = [part async for part in self.transcribe_stream(audio, model, **options)]
        segments = [segment for part in parts for segment in part.segments]
        return replace(parts[-1], text="".join(part.text for part in parts), segments=segments)

    async def transcribe_stream(
        self, audio: Audio, model: str | None = None, **options: Unpack[SpeechOptions]
    ) -> AsyncGenerator[Transcript]:
        """The transcript in parts, if the model was built with --streaming. Such a model needs gRPC."""
        inputs = {name.upper(): array for name, array in _inputs(options, SpeechOptions).items()}
        if isinstance(audio, np.ndarray):
            if audio.ndim != 1:
                raise ValueError(f"samples must be mono, with one dimension, not of shape {audio.shape}")
            inputs["WAV"] = row(audio, np.float32)
        else:
            size = len(audio) if isinstance(audio, bytes) else Path(audio).stat().st_size
            if size > MAX_AUDIO_BYTES:
                raise ServerError(f"the audio has {size} bytes, and the limit is 1 GiB a request")
            content = audio if isinstance(audio, bytes) else await asyncio.to_thread(Path(audio).read_bytes)
            inputs["AUDIO"] = row(content)
        async with aclosing(self._call("speech", model, inputs)) as responses:
            async for outputs in responses:
                details = json.loads(outputs["DETAILS"][0])
                segments = [
                    Segment(**segment | {"words": [Word(**word) for word in segment["words"]]})
                    for segment in details["segments"]
                ]
                yield Transcript(outputs["TRANSCRIPTS"][0], details["language"], details["duration"], segments)

    async def stream(
        self, prompt: Prompt, model: str | None = None, **options: Unpack[TextOptions]
    ) -> AsyncGenerator[Completion]:
        """Closing the generator, or cancelling its task, stops the work on the server."""
        async with aclosing(self._complete(prompt, model, options, stream=True)) as pieces:
            async for piece in pieces:
                yield piece

    async def generate(self, prompt: Prompt, model: str | None = None, **options: Unpack[TextOptions]) -> Completion:
        [whole] = [piece async for piece in self._complete(prompt, model, options, stream=False)]
        return whole

    async def _complete(
        self, prompt: Prompt, model: str | None, options: TextOptions, stream: bool
    ) -> AsyncGenerator[Completion]:
        inputs = _inputs(options, TextOptions) | {"stream": row(stream, bool), "num_return_sequences": row(1, np.int32)}
        inputs |= (
            {"text_input": row(prompt)} if isinstance(prompt, str) else {"messages": row(json.dumps(list(prompt)))}
        )
        names = ["text_output", "finish_reason", "num_input_tokens", "num_output_tokens"]
        wanted = names + ["output_log_probs"] * bool(options.get("return_log_probs"))  # each costs the server time
        async with aclosing(self._call("text", model, inputs, wanted)) as responses:
            async for outputs in responses:
                text, reason, read, written = (outputs[name][0] for name in names)
                yield Completion(text, reason, read, written, outputs.get("output_log_probs", []))

    async def _call(
        self, kind: str, model: str | None, inputs: Arrays, wanted: Sequence[str] = ()
    ) -> AsyncGenerator[Outputs]:
        """If it is abandoned, it sends a stop, since a model that does not stream cannot notice."""
        model, name, binary = model or await self._only_model(kind), uuid4().hex, kind == "speech"
        try:
            async with aclosing(self._transport.call(model, inputs, name, binary, wanted)) as responses:
                async for outputs in responses:
                    yield outputs
        except ServerError as error:  # Triton has several obscure ways to refuse a model of the wrong kind
            names = [model]
            if error.status in ("NOT_FOUND", "INTERNAL"):
                with suppress(ServerError):  # which would hide the first
                    names = await self.names(kind, fresh=True)
            if model not in names:
                raise ServerError(
                    f"the server has no {kind} model {model}; it has {', '.join(names) or 'none'}", "NOT_FOUND"
                ) from error
            raise
        except (asyncio.CancelledError, GeneratorExit):
            self._stops.add(stopping := asyncio.create_task(self._stop(model, name, binary)))
            stopping.add_done_callback(self._stops.discard)
            await asyncio.wait([stopping], timeout=2)  # on a busy server it takes longer, and goes on alone
            raise

    async def _stop(self, model: str, name: str, speech: bool) -> None:
        """A full queue refuses a stop like any other request, so it is sent again, for a minute."""
        stop = {"STOP" if speech else "stop": row(True, bool)}
        for attempt in range(16):
            await asyncio.sleep(attempt / 2)
            try:
                async for _ in self._transport.call(model, stop, name, speech):
                    pass
            except ServerError as error:
                if error.status == "UNAVAILABLE":
                    continue
            return

    async def close(self) -> None:
        for stopping in self._stops:
            stopping.cancel()
        await asyncio.gather(*self._stops, return_exceptions=True)
        await self._transport.client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Client:
    """`AsyncClient`, blocking. Threads may share one."""

    def __init__(self, url: str = DEFAULT_URL) -> None:
        self._client = AsyncClient(url)
        self._streams: WeakSet[AsyncGenerator[Any]] = WeakSet()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="tidehorn-client", daemon=True)
        self._thread.start()

    def _wait[T](self, call: Awaitable[T]) -> T:
        future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(call, None), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C stops the request too

    def configs(self) -> dict[str, dict[str, Any]]:
        return self._wait(self._client.configs())

    def transcribe(self, audio: Audio, model: str | None = None, **options: Unpack[SpeechOptions]) -> Transcript:
        return self._wait(self._client.transcribe(audio, model, **options))

    def transcribe_stream(
        self, audio: Audio, model: str | None = None, **options: Unpack[SpeechOptions]
    ) -> Generator[Transcript]:
        return self._iterate(self._client.transcribe_stream(audio, model, **options))

    def generate(self, prompt: Prompt, model: str | None = None, **options: Unpack[TextOptions]) -> Completion:
        return self._wait(self._client.generate(prompt, model, **options))

    def stream(self, prompt: Prompt, model: str | None = None, **options: Unpack[TextOptions]) -> Generator[Completion]:
        return self._iterate(self._client.stream(prompt, model, **options))

    def _iterate[T](self, items: AsyncGenerator[T]) -> Generator[T]:
        self._streams.add(items)
        try:
            while (item := self._wait(anext(items, None))) is not None:
                yield item
        finally:  # only its loop can close it, and tell the server to stop
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(asyncio.wait_for(items.aclose(), None), self._loop)

    async def _drain(self) -> None:
        """Lets the calls that were interrupted tell the server so."""
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)
        await asyncio.gather(*(stream.aclose() for stream in list(self._streams)), return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_asyncgens()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._wait(self._drain())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
