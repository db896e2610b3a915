"""The gateway as a process, in front of the real server, through OpenAI's own package and a real browser."""

import http.client
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import openai
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from pydantic import BaseModel

from benchmarks.speech import wav_file
from tests.families import write_family
from tests.support import CLIENT_PYTHON, CLIP, SMOLLM, built, checkpoint, words
from tidehorn.speech import audio
from tidehorn_build.server import serving
from tidehorn_client import Client

KEY, CHAT = "sesame", [{"role": "user", "content": "What is the capital of France?"}]
# It must run where PyTorch is not installed.
LAUNCH = "import sys; sys.modules['torch'] = None; from tidehorn_build.cli import main; main()"


@contextmanager
def gateway_for(url):
    command, environment = (
        [CLIENT_PYTHON, "-c", LAUNCH, "gateway", "--url", url, "--port", "0"],
        {"TIDEHORN_API_KEY": KEY},
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", env=os.environ | environment) as process:
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line)))
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`single` and `tiny` have one seat, so a request that stays in it shows."""
    root, quick = tmp_path_factory.mktemp("gateway"), {"device": "cpu", "executor": "torch"}
    built(checkpoint(SMOLLM), root / "built", "chat", max_sequence_length=512, **quick)
    built(checkpoint("openai/whisper-tiny"), root / "built", "tiny", max_batch_size=1, **quick)
    write_family("mamba", root / "source")
    built(root / "source", root / "built", "single", max_batch_size=1, max_sequence_length=10**6, **quick)
    with serving(root / "built") as running:
        yield running


@pytest.fixture(scope="module")
def address(server):
    with gateway_for(server.grpc) as url:
        yield url


@pytest.fixture
def api(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


def test_models(api):
    assert [(model.id, model.kind) for model in api.models.list()] == [
        ("chat", "text"),
        ("single", "text"),
        ("tiny", "speech"),
    ]
    assert api.models.retrieve("tiny").id == "tiny"


def test_every_transcript_format(api, server):
    with Client(server.grpc) as client:
        plain, timed = client.transcribe(CLIP), client.transcribe(CLIP, timestamps="word")

    def ask(kind, **options):
        return api.audio.transcriptions.create(file=CLIP, model="whisper-1", response_format=kind, **options)

    assert ask("json").text == ask("text").strip() == plain.text
    assert re.match(r"1\n00:00:00,\d+ --> ", ask("srt")) and ask("vtt").startswith("WEBVTT")
    verbose = ask("verbose_json", timestamp_granularities=["word", "segment"])
    assert [(word.word, word.start) for word in verbose.words] == [
        (word.text.strip(), word.start) for part in timed.segments for word in part.words
    ]
    assert (verbose.duration, verbose.segments[0].end) == (timed.duration, timed.segments[0].end)
    assert "coming in" in words(api.audio.translations.create(file=CLIP, model="tiny").text)


def test_a_chat_whole_and_streamed(api, server):
    with Client(server.grpc) as client:
        expected = client.generate(CHAT, "chat", max_tokens=30)
    options = {"model": "chat", "messages": CHAT, "temperature": 0, "max_completion_tokens": 30}
    whole = api.chat.completions.create(**options)
    *chunks, last = api.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    assert "Paris" in expected.text and whole.choices[0].message.content == expected.text
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text and len(chunks) > 2
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert whole.usage == last.usage and whole.usage.total_tokens == expected.input_tokens + expected.output_tokens
    cut = api.chat.completions.create(stop="Paris", **options).choices[0]
    assert (cut.message.content, cut.finish_reason) == (expected.text.partition("Paris")[0], "stop")


def test_completions_of_several_prompts_and_choices(api):
    options = {"model": "chat", "prompt": ["The sea", "One two"], "n": 2, "seed": -3, "max_tokens": 4, "echo": True}
    whole, texts = api.completions.create(**options), [""] * 4
    for chunk in api.completions.create(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices] and len(set(texts)) == 4
    assert [text[:7] for text in texts] == ["The sea"] * 2 + ["One two"] * 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 16)


def test_response_formats(api):
    class Answer(BaseModel):
        city: str

    options = {"model": "chat", "messages": CHAT, "temperature": 0, "max_tokens": 60}
    assert api.chat.completions.parse(response_format=Answer, **options).choices[0].message.parsed.city == "Paris"
    reply = api.chat.completions.create(response_format={"type": "json_object"}, **options).choices[0]
    assert isinstance(json.loads(reply.message.content), dict)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "changes, kind, cause",
    [
        ({"model": "tiny"}, openai.NotFoundError, "there is chat, single"),
        ({"model": "chat:other"}, openai.BadRequestError, "no such adapter"),
        ({"temperature": 9}, openai.BadRequestError, "temperature"),
        ({"logit_bias": {"1": 1}}, openai.BadRequestError, "logit_bias is not supported"),
        ({"messages": [{"role": "user", "content": "a " * 600}]}, openai.BadRequestError, "the prompt has"),
        ({"extra_headers": {"Authorization": "Bearer other"}}, openai.AuthenticationError, "API key"),
        ({"user": "a" * (17 << 20)}, openai.APIStatusError, "larger than 16 MiB"),
    ],
)
def test_errors_have_openais_shape(api, changes, kind, cause, stream):
    with pytest.raises(kind, match=cause) as raised:
        api.chat.completions.create(**{"model": "chat", "messages": CHAT, "stream": stream} | changes)
    assert raised.value.type == "invalid_request_error"


def test_a_bad_file_is_400_and_no_server_is_503(api, unused_address):
    with pytest.raises(openai.BadRequestError, match="not an audio or video file"):
        api.audio.transcriptions.create(file=b"words", model="tiny")
    with gateway_for(unused_address) as url, pytest.raises(openai.InternalServerError, match="cannot reach") as raised:
        api.with_options(base_url=f"{url}/v1").models.list()
    assert raised.value.status_code == 503


def test_an_idle_connection_stays_open(address):
    connection = http.client.HTTPConnection(address.removeprefix("http://"))
    for pause in 5.5, 0:  # longer than uvicorn would wait
        connection.request("GET", "/")
        assert connection.getresponse().read()
        time.sleep(pause)


def test_a_disconnect_frees_the_seat(api, server):
    endless = {"model": "single", "prompt": "Hi", "max_tokens": 900_000, "extra_body": {"ignore_eos": True}}
    with api.completions.create(stream=True, **endless) as chunks:
        next(chunks)
    with pytest.raises(openai.APITimeoutError):
        api.completions.create(timeout=1, **endless)
    assert api.completions.create(model="single", prompt="Hi", max_tokens=1).usage.prompt_tokens

    with pytest.raises(openai.APITimeoutError):  # half an hour of speech, which would take minutes
        api.audio.transcriptions.create(
            file=wav_file(np.resize(audio.from_file(CLIP.read_bytes()), 1800 * 16000)), model="tiny", timeout=3
        )
    engines = [
        child for child in psutil.Process(server.process.pid).children() if "tiny_engine" in str(child.cmdline())
    ]
    deadline = time.monotonic() + 30
    while engines[0].cpu_percent(2) > 10:
        assert time.monotonic() < deadline


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page(address):
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-background-networking"]
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as tool,
        tool.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser,
    ):
        page, faults = browser.new_page(viewport={"width": 1100, "height": 490}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(address)
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Use").click()
        expect(page.locator("#speech")).to_be_visible()
        page.locator("#file").set_input_files(CLIP)
        expect(page.locator("#segments")).to_contain_text("coming in")
        page.locator("#segments button").first.click()
        expect(page.locator(".playing")).to_have_count(1)
        page.get_by_label("Message").fill(CHAT[0]["content"])
        page.keyboard.press("Enter")
        expect(page.locator(".assistant")).to_contain_text("Paris")
        if picture := os.environ.get("TIDEHORN_SCREENSHOT"):
            expect(page.locator("#send")).to_have_text("Send")
            page.screenshot(path=picture)

        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#send")).to_have_text("Send")
        page.get_by_label("Message").fill("<b>bold</b>")
        page.keyboard.press("Enter")
        expect(page.locator(".user")).to_have_text("<b>bold</b>")
        page.get_by_role("button", name="New chat").click()
        page.get_by_role("button", name="Record", exact=True).click()
        expect(page.locator("#record")).to_have_text("Stop")
        page.wait_for_timeout(1500)
        page.locator("#record").click()
        expect(page.locator("#progress")).to_have_text(re.compile("^0:0[1-4], no speech"))
        page.evaluate("""() => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File(["words"], "notes.txt"));
            document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
        }""")
        expect(page.get_by_role("alert")).to_contain_text("not an audio or video file")
        assert not faults
