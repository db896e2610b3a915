import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support import CLIENT_PYTHON, CLIP, read_wave, tidehorn, words
from tidehorn_client import AsyncClient, Client, ServerError


@pytest.fixture(params=["grpc", "http"])
def url(request, server):
    return server.grpc if request.param == "grpc" else f"http://{server.http}"


def test_a_path_its_bytes_and_its_samples_give_one_transcript(url):
    with Client(url) as client:
        results = [client.transcribe(audio) for audio in (CLIP, str(CLIP), CLIP.read_bytes(), read_wave(CLIP))]
    assert all(result == results[0] for result in results)
    assert "coming in" in words(results[0].text) and results[0].language == "en"


def test_the_async_client_runs_requests_together(url):
    async def both():
        async with AsyncClient(url) as client:
            return await asyncio.gather(*(client.transcribe(CLIP, "tiny", max_tokens=count) for count in (2, 5)))

    assert [len(result.segments[0].tokens) for result in asyncio.run(both())] == [2, 5]


def test_refusals_are_server_errors(url):
    with Client(url) as client:
        with pytest.raises(ServerError, match="corrupt"):
            client.transcribe(b"junk")
        with pytest.raises(ServerError, match="no speech model absent; it has tiny"):
            client.transcribe(CLIP, "absent")
        with pytest.raises(ServerError, match="no text model tiny; it has none"):
            client.generate("Hi", "tiny", max_tokens=1)
        with pytest.raises(TypeError, match="langauge"):
            client.transcribe(CLIP, langauge="en")


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_no_server_is_explained(scheme, unused_address):
    with Client(scheme + unused_address) as client, pytest.raises(ServerError, match="tidehorn serve"):
        client.transcribe(CLIP)


@pytest.mark.parametrize("status", ["UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN", "NOT_FOUND"])
def test_a_call_that_is_cut_off_is_unavailable(status):
    """As a stopping server or its balancer ends it. The client is held up at each moment of a call in turn."""

    async def refused(address):
        async with AsyncClient(address) as client:
            for moment in range(100):
                call = asyncio.create_task(client.generate("Hi", "any"))
                for _ in range(moment % 20):
                    await asyncio.sleep(0)
                time.sleep(0.005)
                with pytest.raises(ServerError) as caught:
                    await call
                assert caught.value.status == "UNAVAILABLE"
            with pytest.raises(ServerError) as caught:
                await client.configs()
            assert caught.value.status == "UNAVAILABLE"

    message = "Request for unknown model: 'any' has no available versions" * (status == "NOT_FOUND")
    refuse = grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(grpc.StatusCode[status], message))
    methods = {"ModelStreamInfer": refuse, "RepositoryIndex": refuse}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    balancer = grpc.server(ThreadPoolExecutor(1), [service])
    port = balancer.add_insecure_port("127.0.0.1:0")
    balancer.start()
    try:
        asyncio.run(refused(f"127.0.0.1:{port}"))
    finally:
        balancer.stop(None)


def test_the_command_goes_on_after_a_bad_file(url, tmp_path):
    files = tmp_path / "absent.wav", CLIP
    result = tidehorn("transcribe", *files, "--url", url, "--language", "en", python=CLIENT_PYTHON)
    assert "Traceback" not in result.stderr and "Warning" not in result.stderr
    assert result.returncode == 1 and "absent.wav" in result.stderr and "coming in" in words(result.stdout)


def test_the_client_and_the_command_line_import_no_torch():
    code = "import sys, tidehorn_build.cli; from tidehorn_client import Client; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_file_past_the_limit_is_refused_before_it_is_sent(tmp_path, unused_address):
    with open(tmp_path / "huge.wav", "wb") as file:
        file.truncate(3 << 30)
    with Client(unused_address) as client, pytest.raises(ServerError, match="limit is 1 GiB"):
        client.transcribe(tmp_path / "huge.wav")


@pytest.mark.parametrize("prompt, scheme, cause", [("Hi", "ftp://", "neither HOST:PORT"), ("\udcff", "", "utf-8")])
def test_wrong_arguments_get_a_message_and_no_traceback(unused_address, prompt, scheme, cause):
    result = tidehorn("generate", prompt, "--model", "any", "--url", scheme + unused_address)
    assert result.stderr.startswith("error: ") and cause in result.stderr
