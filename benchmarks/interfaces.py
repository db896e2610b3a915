"""Times each feature through each way in, beside the same work with no server. The models are small, so overhead shows.

python -m benchmarks.interfaces --speech FOLDER
"""

import asyncio
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import sleep
from typing import Annotated, Any, NamedTuple

import aiohttp
import numpy as np
import torch
import typer
from typer import Option

from benchmarks import checkpoints, ways
from benchmarks.speech import mp3_file, wav_file
from benchmarks.workload import time_requests
from tidehorn.device import Device
from tidehorn.manifest import engine_folder
from tidehorn.network import Network
from tidehorn.speech import SAMPLE_RATE, audio
from tidehorn.speech.engine import SpeechEngine
from tidehorn.text.engine import TextEngine
from tidehorn_build.build import build as build_model
from tidehorn_build.checkpoint import locate
from tidehorn_build.server import Server, listens, serving
from tidehorn_client import AsyncClient, Client

CROWDS = 7, 100, 1000
DICE = np.random.default_rng(0)


class Case(NamedTuple):
    name: str
    requests: list[tuple[Path | int, ways.Options]]  # all sent at once: a recording, or the length of a new prompt


def speech_cases(speech: Path, scratch: Path, minutes: int) -> Iterator[Case]:
    clips, english = sorted(path for path in speech.glob("librispeech/**/*") if path.is_file()), {"language": "en"}
    waves = [audio.from_file(clip.read_bytes()) for clip in clips[:20]]
    (second := scratch / "second.wav").write_bytes(wav_file(waves[0][SAMPLE_RATE // 2 :][:SAMPLE_RATE]))
    minute = mp3_file(np.concatenate(waves)[: 60 * SAMPLE_RATE])
    (recording := scratch / "long.mp3").write_bytes(minute * minutes)
    yield Case("speech: a 1 s clip", [(second, english)])
    features: dict[str, ways.Options] = {
        "plain": {},
        "word times": {"timestamps": "word"},
        "5 beams": {"beam_width": 5},
        "sampled": {"temperature": 0.3},
        "an adapter": {"lora_name": "0"},
    }
    for name, options in features.items():
        yield Case(f"speech: 7 clips, {name}", [(clip, english | options) for clip in clips[:7]])
    for count in CROWDS[1:]:
        yield Case(f"speech: {count} clips", [(clip, english) for clip in islice(cycle(clips), count)])
    yield Case(f"speech: an MP3 of {minutes} minutes", [(recording, english)])


def text_cases() -> Iterator[Case]:
    def mixed(count: int, options: ways.Options) -> list[tuple[Path | int, ways.Options]]:
        lengths = np.random.default_rng(count).integers((1, 1), (300, 100), (count, 2)).tolist()
        return [(length, {"max_tokens": tokens, "end_id": -1} | options) for length, tokens in lengths]

    for length, tokens in (1, 1), (1, 100), (30_000, 1):
        yield Case(f"text: {length} in, {tokens} out", [(length, {"max_tokens": tokens, "end_id": -1})])
    features: dict[str, ways.Options] = {
        "plain": {},
        "streamed": {"stream": True},
        "4 beams": {"beam_width": 4},
        "sampled": {"temperature": 0.8, "top_p": 0.9},
        "an adapter": {"lora_name": "0"},
    }
    for name, options in features.items():
        yield Case(f"text: 7 mixed, {name}", mixed(7, options))
    for count in CROWDS[1:]:
        yield Case(f"text: {count} mixed", mixed(count, {}))


async def time_case(case: Case, way: ways.Way) -> float:
    """Seconds for all its requests. A quick case is run three times."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.3:
        requests = [
            (given if isinstance(given, Path) else " ".join(DICE.choice(checkpoints.WORDS, given)), options)
            for given, options in case.requests
        ]
        times.append(await time_requests(lambda n: way(*requests[n]), range(len(requests)), len(requests)))  # noqa: B023
    return median(times)


@contextmanager
def gateway_for(server: Server) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tidehorn_build", "gateway", "--url", server.grpc, "--port", str(port)]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None and not listens(f"127.0.0.1:{port}"):
                sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def compare(cases: list[Case], bare: ways.Way, server: Server, gateway: str, only: str) -> None:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        session = aiohttp.ClientSession(
            gateway, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )
        threads = stack.enter_context(ThreadPoolExecutor(max(CROWDS)))
        columns = {
            "no server": bare,
            "gRPC": ways.asynchronous(await enter(AsyncClient(server.grpc))),
            "HTTP": ways.asynchronous(await enter(AsyncClient(f"http://{server.http}"))),
            "blocking client": ways.blocking(stack.enter_context(Client(server.grpc)), threads),
            "gateway": ways.gateway(await enter(session)),
            "command": ways.command(server.grpc),
        }
        columns = {name: way for name, way in columns.items() if re.search(only, name)}
        print("| Milliseconds |", " | ".join(columns), "|")
        for case in cases:
            print(f"| {case.name} |", end="")
            for name, way in columns.items():
                cell = ""
                if name != "command" or len(case.requests) == 1:
                    with suppress(ways.Unsupported):
                        cell = f"{1e3 * await time_case(case, way):,.0f}"
                print(f" {cell} |", end="", flush=True)
            print()


def make_builds(whisper: str, options: str, repository: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        geometry: dict[str, Any] = checkpoints.SMOLLM_135M
        checkpoints.write_text(checkpoints.random_model("cpu", torch.float16, **geometry), Path(folder))
        for name, source in ("speech", str(locate(whisper, Path()))), ("text", folder):
            build_model(checkpoints.recipe(source, f"adapters=2,memory_budget=4GiB,{options}"), name, repository)


def main(
    speech: Annotated[Path, Option(help="The folder of real speech.")],
    whisper: str = "openai/whisper-tiny",
    build: Annotated[str, Option(help="As for the speed benchmark.")] = "executor=auto",
    minutes: Annotated[int, Option(help="In the long recording.")] = 180,
    cases: Annotated[str, Option(help="A pattern for the rows to run.")] = "",
    only: Annotated[str, Option(help="A pattern for the columns.")] = "",
    work: Annotated[Path | None, Option(help="Keep the builds here, and reuse them.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        repository = work or Path(scratch, "built")
        if not repository.exists():
            make_builds(whisper, build, repository)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        heard, written = (Network(engine_folder(repository, name), Device(device)) for name in ("speech", "text"))
        bare = ways.no_server(SpeechEngine(heard), TextEngine(written))
        every = *text_cases(), *speech_cases(speech, Path(scratch), minutes)
        with serving(repository) as server, gateway_for(server) as gateway:
            asyncio.run(compare([case for case in every if re.search(cases, case.name)], bare, server, gateway, only))


if __name__ == "__main__":
    typer.run(main)
