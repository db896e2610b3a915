"""Each way in to a model, as a function that sends one request. One that has no place for an option says so."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp

from tidehorn.speech import audio
from tidehorn.speech.engine import SpeechEngine
from tidehorn.speech.job import Job as SpeechJob
from tidehorn.speech.windows import Cutter
from tidehorn.text.engine import TextEngine
from tidehorn.text.job import Job as TextJob
from tidehorn_client import AsyncClient, Client

Options = dict[str, Any]  # the client's, and "stream"
Way = Callable[[Path | str, Options], Awaitable[object]]  # takes a recording or a prompt


class Unsupported(Exception):
    pass


def _renamed(options: Options, names: dict[str, str]) -> Options:
    if options.keys() - names.keys():
        raise Unsupported
    return {names[name]: value for name, value in options.items() if names[name]}


def no_server(speech: SpeechEngine, text: TextEngine) -> Way:
    """All the work, in this process."""
    cutter, threads = Cutter(), ThreadPoolExecutor(4)

    def prepare(path: Path, options: Options) -> tuple[audio.Samples, SpeechJob]:
        samples = audio.from_file(path.read_bytes())
        return samples, SpeechJob(length=len(samples), windows=cutter.cut(samples, True), **options)

    async def send(given: Path | str, options: Options) -> object:
        if isinstance(given, str):
            return await text.generate(TextJob(tokens=text.vocabulary.prompt(given), **options))
        return await speech.transcribe(*await asyncio.wrap_future(threads.submit(prepare, given, options)))

    return send


def asynchronous(client: AsyncClient) -> Way:
    async def send(given: Path | str, options: Options) -> object:
        if isinstance(given, Path):
            return await client.transcribe(given, **options)
        if (options := dict(options)).pop("stream", False):
            return [piece async for piece in client.stream(given, **options)]
        return await client.generate(given, **options)

    return send


def blocking(client: Client, threads: ThreadPoolExecutor) -> Way:
    def send(given: Path | str, options: Options) -> object:
        if isinstance(given, Path):
            return client.transcribe(given, **options)
        if options.pop("stream", False):
            return list(client.stream(given, **options))
        return client.generate(given, **options)

    return lambda given, options: asyncio.wrap_future(threads.submit(send, given, dict(options)))


def gateway(session: aiohttp.ClientSession) -> Way:
    names = {name: name for name in ("language", "temperature", "top_p", "max_tokens", "stream")}
    names |= {"timestamps": "timestamp_granularities[]", "end_id": "ignore_eos", "lora_name": ""}

    async def send(given: Path | str, options: Options) -> object:
        fields, adapter = _renamed(options, names), options.get("lora_name", "")
        if isinstance(given, str):
            body = {"temperature": 0} | fields | {"model": f"text:{adapter}", "prompt": given, "ignore_eos": True}
            request = session.post("/v1/completions", json=body)
        else:
            fields |= {"model": f"speech:{adapter}"} | (
                {"response_format": "verbose_json"} if "timestamps" in options else {}
            )
            form = aiohttp.FormData({name: str(value) for name, value in fields.items()})
            form.add_field("file", given.open("rb"))
            request = session.post("/v1/audio/transcriptions", data=form)
        async with request as reply:
            content = await reply.read()
            assert reply.ok, content
            return content if options.get("stream") else json.loads(content)

    return send


def command(url: str) -> Way:
    """It starts a process for each request, and stops at an end token."""
    names = {name: f"--{name.replace('_', '-')}" for name in ("language", "beam_width", "max_tokens")}
    names |= {"lora_name": "--lora", "end_id": ""}

    async def send(given: Path | str, options: Options) -> object:
        flags = [str(part) for pair in _renamed(options, names).items() for part in pair]
        start = ["transcribe", str(given)] if isinstance(given, Path) else ["generate", "-"]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tidehorn_build", *start, "--url", url, *flags,
            stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE,
        )  # fmt: skip
        printed, _ = await process.communicate(given.encode() if isinstance(given, str) else b"")
        assert process.returncode == 0
        return printed

    return send
