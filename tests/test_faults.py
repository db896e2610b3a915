"""Overload, deaths and a long run of mixed requests, against `tidehorn serve` as a process."""

import asyncio
import os
import random
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.families import write_family
from tests.support import CLIP, CUDA, QUICK, built, call, infer, patch_engine, streaming
from tests.test_serve import ANY_PORTS
from tidehorn_client import AsyncClient, Client, ServerError

ENDLESS = {"text_input": "a secret", "end_id": -1}
pytestmark = [pytest.mark.gpu] * CUDA
# A seed of 13 makes a kernel fail its bounds check, after which the process cannot use the GPU again.
FATAL = """
import torch
from tidehorn.decoding.runner import Runner
start = Runner.start
def fatal_start(self, step):
    if any(row.sequence.sampling.seed == 13 for row in step.rows):
        self.history[torch.tensor([len(self.history)], device=self.history.device)]
    start(self, step)
Runner.start = fatal_start
"""
# Preprocessing takes seconds over a request with a prompt, as it would over a long recording.
SLOW_PROMPTS = """
import time
def transform(self, inputs, transform=TritonPythonModel.transform):
    time.sleep(3 * ("PROMPT" in inputs))
    return transform(self, inputs)
TritonPythonModel.transform = transform
"""
SMALL_ROOM = "import tidehorn.serving.engine_adapter as adapter; adapter.MOST_BYTES = 4 << 20"
# No cycle is ever collected, and each upload has a file for as long as it lives.
WATCHED_UPLOADS = """
import gc, os, tempfile, weakref
gc.disable()
def read(self, request, read=TritonPythonModel.read):
    inputs, (descriptor, path) = read(self, request), tempfile.mkstemp(".upload", dir=self.folder)
    os.close(descriptor)
    weakref.finalize(inputs["SAMPLES"], os.remove, path)
    return inputs
TritonPythonModel.read = read
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory, small_whisper):
    root, quick = tmp_path_factory.mktemp("faults"), QUICK | {"max_step_tokens": 64}
    for name in "mamba", "llama":
        write_family(name, root / name)
    built(
        root / "mamba", root / "built", "narrow", max_batch_size=1, max_queue_size=3, max_sequence_length=10**6, **quick
    )
    built(root / "llama", root / "built", "wide", max_batch_size=64, page_size=4, **quick)
    patch_engine(
        built(small_whisper, root / "built", "speech", max_queue_size=2, max_batch_size=2, **quick), SMALL_ROOM
    )
    patch_engine(root / "built/speech_engine/1", WATCHED_UPLOADS)
    patch_engine(root / "built/narrow_engine/1", FATAL)
    patch_engine(root / "built/speech_preprocess/1", SLOW_PROMPTS)
    return root / "built"


@contextmanager
def started(repository, log):
    command = [sys.executable, "-m", "tidehorn_build", "serve", "--repository", repository, *ANY_PORTS]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # so that memory which is freed leaves the count
    with (
        open(log, "wb") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", env=environment) as process,
    ):
        try:
            grpc, http, metrics = re.findall(r"127[\d.:]+", process.stdout.readline())
            yield SimpleNamespace(process=process, grpc=grpc, http=http, metrics=metrics, log=log)
        finally:
            process.terminate()
            process.wait()


@pytest.fixture(scope="module")
def server(repository):
    with started(repository, repository.parent / "log") as running:
        yield running


def metrics(server, model):
    time.sleep(1)
    page = urllib.request.urlopen(f"http://{server.metrics}/metrics", timeout=10).read().decode()
    return {name: float(value) for name, value in re.findall(rf'tidehorn_(\w+){{[^}}]*model="{model}"}} (\S+)', page)}


def stubs(server, name):
    return [
        child for child in psutil.Process(server.process.pid).children(recursive=True) if name in str(child.cmdline())
    ]


@contextmanager
def held_up(server, name):
    """Triton takes a model that is silent for a second to be unhealthy, so this must be brief."""
    held = stubs(server, name)
    with ExitStack() as resuming:
        for stub in held:
            stub.suspend()
            resuming.callback(stub.resume)
        yield


def test_metrics_count_the_work_and_logs_hold_none_of_it(server):
    with Client(server.grpc) as client:
        text = client.generate("a secret", "wide", max_tokens=7, end_id=-1)
        speech = client.transcribe(CLIP, "speech", min_tokens=3, max_tokens=3)
        with pytest.raises(ServerError):
            client.generate("a secret" * 500, "wide")
    wide, heard = metrics(server, "wide"), metrics(server, "speech")
    assert (wide["input_tokens_total"], wide["output_tokens_total"]) == (text.input_tokens, 7)
    assert wide["time_to_first_token_seconds_count"] == wide["time_per_token_seconds_count"] == 1
    assert 0 < wide["time_per_token_seconds_sum"] < 1
    assert (heard["audio_seconds_total"], heard["output_tokens_total"]) == (pytest.approx(speech.duration), 3)
    assert b"secret" not in server.log.read_bytes()


def test_a_full_engine_refuses_at_once_and_still_takes_a_stop(server):
    with ExitStack() as streams, Client(server.grpc) as client:
        for name in "abc":
            streams.enter_context(streaming(server, "narrow", name, **ENDLESS))
        levels = metrics(server, "narrow")
        assert (levels["running_requests"], levels["queue_depth"], levels["seats_used_ratio"]) == (3, 2, 1)
        with pytest.raises(ServerError, match="limit of 3") as raised:
            client.generate("Hi", "narrow")
        assert raised.value.status == "UNAVAILABLE"
        for name in "abc":
            call(server, "narrow", request_id=name, stop=True)
        assert client.generate("Hi", "narrow", max_tokens=1).input_tokens
    assert metrics(server, "narrow")["refused_requests_total"] == 1


def test_a_stop_that_overtakes_its_request_still_ends_it(server):
    """It does so while a large upload is copied to preprocessing. That is slow here because it is held up."""
    heard = metrics(server, "speech").get("audio_seconds_total", 0)
    clip = {"AUDIO": CLIP.read_bytes(), "MAX_TOKENS": 1, "TEMPERATURE": 0.0}
    infer(server, "speech", request_id="slow", STOP=True)
    with held_up(server, "speech_preprocess"):
        with streaming(server, "speech", "slow", **clip):
            time.sleep(0.3)
        time.sleep(0.3)
    time.sleep(2)
    assert metrics(server, "speech").get("audio_seconds_total", 0) == heard
    infer(server, "speech", request_id="slow", **clip)  # the id can be used again
    assert metrics(server, "speech")["audio_seconds_total"] > heard


@pytest.mark.skipif(CUDA, reason="a GPU would finish the request")
def test_a_stop_that_a_full_queue_refuses_is_sent_again(server):
    async def abandon():
        async with AsyncClient(server.grpc) as client:
            options = {"min_tokens": 440, "temperature": 1.0, "skip_silence": False, "sequential": True}
            long = asyncio.create_task(client.transcribe(np.ones(110 * 16000) / 9, "speech", **options))
            while not (await levels())["running_requests"]:
                assert not long.done()
            others = []
            for prompt in "Hi", "Hi", *[None] * 6:
                others.append(asyncio.create_task(client.transcribe(CLIP, "speech", prompt=prompt, max_tokens=1)))
                await asyncio.sleep(0.05)
            long.cancel()
            assert "Exceeds maximum queue size" in str(await asyncio.gather(*others, return_exceptions=True))
            while (now := await levels())["running_requests"]:
                pass
            return now

    def levels():
        return asyncio.to_thread(metrics, server, "speech")

    heard = metrics(server, "speech").get("audio_seconds_total", 0)
    assert asyncio.run(asyncio.wait_for(abandon(), 120))["audio_seconds_total"] < heard + 110


def test_the_queue_before_preprocessing_is_bounded(server):
    async def flood():
        async with AsyncClient(server.grpc) as client:
            calls = [client.transcribe(CLIP.read_bytes(), "speech", max_tokens=1, temperature=0) for _ in range(40)]
            return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

    with ThreadPoolExecutor() as threads, held_up(server, "speech_preprocess"):
        flooding = threads.submit(asyncio.run, flood())
        time.sleep(0.7)
    errors = [each for each in flooding.result() if isinstance(each, Exception)]
    assert {error.status for error in errors} == {"UNAVAILABLE"} and len(errors) < 40, set(map(str, errors))
    assert any("Exceeds maximum queue size" in str(error) for error in errors)


def test_an_engine_counts_the_bytes_that_it_holds(server):
    with Client(server.grpc) as client:
        with pytest.raises(ServerError, match="GiB of requests") as raised:
            client.transcribe(np.zeros(3 << 20), "speech")
        assert raised.value.status == "UNAVAILABLE" and client.transcribe(np.zeros(1 << 20), "speech").text == ""


def test_an_upload_is_freed_with_no_collection_however_its_request_ends(server, repository):
    def uploads():
        return list(repository.glob("speech_engine/1/*.upload"))

    async def send():
        async with AsyncClient(server.grpc) as client:
            await client.transcribe(CLIP, "speech", max_tokens=2, beam_width=2, timestamps="word")
            with pytest.raises(ServerError, match="MIN_TOKENS"):
                await client.transcribe(CLIP, "speech", min_tokens=999)
            with pytest.raises(ServerError, match="limit of"):
                await client.transcribe(np.zeros(3 << 20), "speech", skip_silence=False)
            before = set(uploads())
            left = asyncio.create_task(client.transcribe(CLIP, "speech", min_tokens=400))
            while not set(uploads()) - before:
                assert not left.done()
                await asyncio.sleep(0.002)
            left.cancel()
            await asyncio.wait([left])

    asyncio.run(send())
    time.sleep(1)
    assert not uploads()


def test_memory_stays_flat_under_overload(server):
    """Each flood sends 25 MB, and most of it is refused. Triton's heap wanders by about twice a flood's size."""
    wave, sizes = np.random.default_rng(0).normal(0, 0.1, 250_000), []
    options = {"max_tokens": 1, "temperature": 0, "language": "en", "skip_silence": False}

    async def flood():
        async with AsyncClient(server.grpc) as client:
            calls = [client.transcribe(wave, "speech", **options) for _ in range(25)]
            return await asyncio.gather(*calls, return_exceptions=True)

    for _ in range(52):
        assert {each.status for each in asyncio.run(flood()) if isinstance(each, Exception)} == {"UNAVAILABLE"}
        memories = [process.memory_info() for process in stubs(server, "")]
        sizes.append(sum(each.rss - each.shared for each in memories) >> 20)  # /dev/shm stays at its most
    print("MiB:", sizes)
    assert min(sizes[-4:]) - max(sizes[:4]) < 120  # about a tenth of what is sent in between


def test_thousands_of_mixed_requests_get_their_own_answers_and_leave_nothing(server, full):
    count = 10_000 if full else 2000
    prompts = [
        {"prompt": f"{n} aaab aaac" * (1 + n % 3), "max_tokens": 1 + n % 4, "temperature": n % 2, "seed": n}
        for n in range(50)
    ]
    [engine], dice, sizes = stubs(server, "wide_engine"), random.Random(0), []

    async def soak():
        async with AsyncClient(server.grpc) as client:
            expected = [await client.generate(model="wide", end_id=-1, **own) for own in prompts]
            numbers = iter(range(count))

            async def caller():
                for number in numbers:
                    own, fate = prompts[index := dice.randrange(50)] | {"model": "wide", "end_id": -1}, dice.random()
                    if fate < 0.05:
                        with pytest.raises(ServerError, match="invalid request"):
                            await client.generate(
                                **own | dice.choice([{"top_p": 2}, {"end_id": 9999}, {"lora_name": "x"}])
                            )
                    elif fate < 0.15:
                        with suppress(TimeoutError):
                            await asyncio.wait_for(client.generate(**own | {"max_tokens": 300}), dice.random() / 10)
                    elif fate < 0.5:
                        assert "".join([piece.text async for piece in client.stream(**own)]) == expected[index].text
                    else:
                        assert await client.generate(**own) == expected[index]
                    if number in (count * 3 // 10, count - 1):
                        sizes.append(engine.memory_info().rss)

            await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(48))), 400)

    asyncio.run(soak())
    time.sleep(1)
    levels = metrics(server, "wide")
    assert [levels[name] for name in ("running_requests", "seats_used_ratio", "pages_used_ratio")] == [0, 0, 0]
    assert sizes[1] - sizes[0] < 30 << 20


def test_a_killed_engine_fails_its_clients_and_health_and_comes_back(server):
    def healthy():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://{server.http}/v2/health/ready", timeout=5).status == 200

    with streaming(server, "narrow", stream=True, **ENDLESS) as responses:
        assert responses.get(timeout=30)[0]
        stubs(server, "narrow_engine")[0].kill()
        while not responses.get(timeout=10)[1]:
            pass
    assert not healthy()
    assert next(line for line in server.process.stdout if line.startswith("Ready")) and healthy()
    assert call(server, "narrow", text_input="Hi", max_tokens=1)


@pytest.mark.gpu
def test_a_fatal_gpu_error_fails_its_clients_and_the_model_comes_back(server):
    with Client(server.grpc) as client:
        before = client.generate("Hi", "narrow", max_tokens=4)
        with pytest.raises(ServerError):
            client.generate("Hi", "narrow", seed=13)
    start = time.monotonic()
    assert next(line for line in server.process.stdout if line.startswith("Ready"))
    print(f"back after {time.monotonic() - start:.0f} s")
    with Client(server.grpc) as client:
        assert client.generate("Hi", "narrow", max_tokens=4) == before


def test_only_its_caller_can_cancel_a_call(server):
    """gRPC raises CancelledError for a call that it gives up, as it does all of a channel's when that is closed."""

    async def cut_off():
        async with AsyncClient(server.grpc) as client:
            pieces = client.stream("Hi", "narrow", end_id=-1)
            await anext(pieces)
        async for _ in pieces:
            pass

    with pytest.raises(ServerError) as caught:
        asyncio.run(cut_off())
    assert caught.value.status == "UNAVAILABLE"


def test_sigterm_lets_requests_finish_for_a_while_refuses_more_and_ends_every_process(server):
    def knock():
        """An error that names the model is an answer. A request that was lost would be cut off instead."""
        while not ending.done():
            with pytest.raises(ServerError, match="narrow"):
                client.generate("Hi", "narrow")

    children = psutil.Process(server.process.pid).children(recursive=True)
    with Client(server.grpc) as client, ThreadPoolExecutor(4) as threads:
        options = {"max_tokens": 100, "end_id": -1}
        expected = client.generate("Hi", "wide", **options).text
        endless, short = client.stream("Hi", "narrow", end_id=-1), client.stream("Hi", "wide", **options)
        next(endless)
        first = next(short)
        server.process.terminate()
        assert "".join(piece.text for piece in (first, *short)) == expected
        with pytest.raises(ServerError, match="the server is stopping") as refused:
            while True:  # until the signal has been acted on
                client.generate("Hi", "wide", max_tokens=1)
        ending = threads.submit(list, endless)
        for knocking in [threads.submit(knock) for _ in range(3)]:
            knocking.result()
        with pytest.raises(ServerError, match="being unloaded") as late:
            ending.result()
    assert refused.value.status == late.value.status == "UNAVAILABLE"
    assert server.process.wait(30) == 0 and not psutil.wait_procs(children, timeout=5)[1]
