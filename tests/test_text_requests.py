"""SmolLM2 through the real server."""

import asyncio
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from tritonclient.utils import InferenceServerException

from tests.families import write_family
from tests.support import CUDA, SMOLLM, built, call, checkpoint, infer, streaming, tidehorn
from tidehorn_build.server import serving
from tidehorn_client import AsyncClient, Client, ServerError

PROMPT = "The tide comes in twice a day because"
CHAT = [{"role": "user", "content": "Say hello in Chinese, with an emoji."}]
ENDLESS = {"text_input": "Hi", "end_id": -1}
pytestmark = [pytest.mark.gpu] * CUDA  # where there is a GPU, all of this runs on it


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`smol` is real. `single` has one seat, so any request that stays in it shows. `unary` does not stream."""
    root = tmp_path_factory.mktemp("text")
    limits = {"dtype": "float32", "max_step_tokens": 16, "memory_budget": "2GiB"}
    built(checkpoint(SMOLLM), root / "built", "smol", max_batch_size=8, max_sequence_length=512, **limits)
    write_family("mamba", root / "source")
    for name in "single", "unary":
        options = {"executor": "torch", "streaming": name == "single", "max_sequence_length": 10**6}
        built(root / "source", root / "built", name, max_batch_size=1, **limits, **options)
    with serving(root / "built") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc) as connected:
        yield connected


@pytest.fixture(scope="module")
def oracle():
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM))
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(SMOLLM), dtype=torch.float32)

    def generate(prompt, **options):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = model.generate(ids, **{"max_new_tokens": 20} | options, return_dict_in_generate=True, output_scores=True)
        tokens = made.sequences[0, ids.shape[1] :].tolist()
        log_probs = [float(scores[0].log_softmax(0)[token]) for scores, token in zip(made.scores, tokens)]
        return tokenizer.decode(tokens, skip_special_tokens=True), ids[0].tolist(), tokens, log_probs

    return generate


def post(server, route, **body):
    return urllib.request.urlopen(f"http://{server.http}/v2/models/{route}", json.dumps(body).encode(), timeout=60)


@pytest.mark.parametrize("prompt", [PROMPT, CHAT], ids=["text", "chat"])
@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_greedy_text_is_transformers_whole_and_streamed(server, oracle, prompt, scheme):
    text, ids, tokens, log_probs = oracle(prompt)
    with Client(f"{scheme}://{getattr(server, scheme)}") as client:
        whole = client.generate(prompt, "smol", max_tokens=20, return_log_probs=True)
        pieces = list(client.stream(prompt, "smol", max_tokens=20))
    count = len(tokens) - (tokens[-1] == 2)
    assert (whole.text, whole.input_tokens, whole.output_tokens) == (text, len(ids), count)
    assert whole.finish_reason == ("stop" if tokens[-1] == 2 else "length")
    assert whole.log_probs == pytest.approx(log_probs[:count], abs=2e-3)
    assert "".join(piece.text for piece in pieces) == text and sum(piece.output_tokens for piece in pieces) == count
    assert len(pieces) > 2 and [piece.finish_reason for piece in pieces] == [""] * (len(pieces) - 1) + [
        whole.finish_reason
    ]


def test_the_tensors_of_existing_clients(server, oracle):
    text, ids, _, _ = oracle(PROMPT)
    unset = {"stop_words": [""], "bad_words": [""], "top_k": 0, "top_p": 0.0, "return_context_logits": False}
    older = {"min_length": 1, "random_seed": np.array([[7]], np.uint64), "return_num_output_tokens": True}
    [result] = call(server, text_input=PROMPT, max_tokens=20, exclude_input_in_output=False, **unset, **older)
    assert result.as_numpy("text_output").tolist() == [(PROMPT + text).encode()]
    assert result.as_numpy("num_input_tokens").item() == len(ids)
    pieces = call(server, text_input=PROMPT, max_tokens=20, stream=True)
    assert b"".join(piece.as_numpy("text_output")[0] for piece in pieces).decode() == text
    assert json.load(post(server, "smol/generate", text_input=PROMPT, max_tokens=20))["text_output"] == text


def test_a_slow_request_that_does_not_stream_gets_one_response(server):
    start, count = time.monotonic(), 256
    while time.monotonic() - start < 2:
        start, count = time.monotonic(), count * 2
        assert len(call(server, "single", max_tokens=count, **ENDLESS)) == 1


def test_the_engine_takes_token_ids(server, oracle):
    _, ids, tokens, _ = oracle(PROMPT)
    inputs = {"input_ids": [*ids, 0, 0], "input_lengths": len(ids), "request_output_len": 20}
    [result] = call(server, "smol_engine", **inputs)
    assert result.as_numpy("output_ids").tolist() == [[tokens]] and result.as_numpy("sequence_length").item() == 20
    pieces = call(server, "smol_engine", streaming=True, **inputs)
    assert np.concatenate([piece.as_numpy("output_ids") for piece in pieces], 2).tolist() == [[tokens]]
    with pytest.raises(InferenceServerException, match="beyond the vocabulary"):
        call(server, "smol_engine", input_ids=[10**6])


def test_rows_and_sequences(server, client):
    prompts = [PROMPT, "Hi"]
    [result] = call(server, text_input=np.array(prompts, object)[:, None], max_tokens=np.full((2, 1), 6, np.int32))
    assert result.as_numpy("text_output").tolist() == [
        client.generate(p, "smol", max_tokens=6).text.encode() for p in prompts
    ]
    [result] = call(server, text_input="Hi", max_tokens=8, temperature=1.5, num_return_sequences=3)
    assert len(set(result.as_numpy("text_output"))) == 3 and result.as_numpy("cum_log_probs").shape == (1, 3)


def test_a_model_without_streaming_takes_unary_calls(server, client):
    [text] = infer(server, "unary", text_input="Hi", max_tokens=5).as_numpy("text_output")
    assert text.decode() == client.generate("Hi", "single", max_tokens=5).text


def test_options_match_transformers(client, oracle):
    text, _, tokens, _ = oracle(PROMPT)
    for ours, theirs in [({"repetition_penalty": 1.8},) * 2, ({"beam_width": 3}, {"num_beams": 3})]:
        assert client.generate(PROMPT, "smol", max_tokens=20, **ours).text == oracle(PROMPT, **theirs)[0] != text
    word = text.split()[2]
    assert word not in client.generate(PROMPT, "smol", max_tokens=20, bad_words=[word]).text.split()
    bias = {"embedding_bias_words": [" sea"], "embedding_bias_weights": [99.0]}
    assert client.generate(PROMPT, "smol", max_tokens=3, **bias).text == " sea sea sea"
    assert client.generate(PROMPT, "smol", max_tokens=20, end_id=tokens[0]).output_tokens == 0
    assert client.generate(PROMPT, "smol", max_tokens=20, end_id=tokens[0], min_tokens=4).output_tokens >= 4


def test_a_stop_inside_and_across_tokens_is_not_streamed(client, oracle):
    text = oracle(PROMPT)[0]
    pieces = list(client.stream(PROMPT, "smol", max_tokens=20, stop_words=["never", text[18:29]]))
    assert "".join(piece.text for piece in pieces) == text[:18] and pieces[-1].finish_reason == "stop"


def test_a_seed_gives_the_same_text_in_any_company(client):
    def draw(seed):
        options = [{"top_k": 20}, {"top_p": 0.9, "frequency_penalty": 0.5}, {"temperature": 1.3}][seed % 3]
        return client.generate("Once", "smol", max_tokens=10, seed=seed, **options).text

    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(draw, range(12)))
    assert together[:4] == list(map(draw, range(4))) and len(set(together)) > 8


def test_pieces_keep_their_order_under_load(server):
    async def compare(client, prompt):
        pieces = [piece.text async for piece in client.stream(prompt, "single", max_tokens=40, end_id=-1)]
        return "".join(pieces) == (await client.generate(prompt, "single", max_tokens=40, end_id=-1)).text

    async def load():
        async with AsyncClient(server.grpc) as client:
            return await asyncio.gather(*(compare(client, str(number)) for number in range(24)))

    assert all(asyncio.run(load()))


BAD = {
    "exactly one of": [{"max_tokens": 3}, {"text_input": ""}, {"text_input": "a", "messages": json.dumps(CHAT)}],
    "has 601 tokens.*to 511": [{"text_input": "a " * 600}],
    "not valid UTF-8": [{"text_input": b"\xff"}],
    "messages must be": [{"messages": text} for text in ("{", "[]", '[{"role": "king", "content": ""}]')],
    "temperature": [{"text_input": "a", "temperature": value} for value in (-1.0, float("nan"))],
    "max_tokens": [{"text_input": "a", "max_tokens": 0}, {"text_input": "a", "max_tokens": 2, "min_tokens": 3}],
    "embedding_bias_weights": [{"text_input": "a", "embedding_bias_words": ["a"]}],
    "beam width is 9": [{"text_input": "a", "beam_width": 9}],
    "no such adapter": [
        {"text_input": "a", "lora_name": "x"},
        {"text_input": "a", "lora_task_id": np.zeros((1, 1), np.uint64)},
    ],
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_names_its_cause(server, cause):
    for inputs in BAD[cause]:
        with pytest.raises(InferenceServerException, match=cause):
            call(server, **inputs)


def assert_the_seat_is_free(server, model="single"):
    """The request that held it would run for many minutes."""
    assert call(server, model, text_input="Hi", max_tokens=1)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_goes_frees_its_seat(server, stream):
    with streaming(server, "single", stream=stream, **ENDLESS):
        time.sleep(0.5)
    assert_the_seat_is_free(server)
    with streaming(server, "single_engine", input_ids=[1], end_id=-1, streaming=stream):
        time.sleep(0.5)
    assert_the_seat_is_free(server)


def test_an_http_disconnect_frees_its_seat(server):
    with post(server, "single/generate_stream", stream=True, **ENDLESS) as reply:
        assert reply.readline().startswith(b"data:")
    assert_the_seat_is_free(server)


@pytest.mark.parametrize("model", ["single", "unary"])
def test_a_running_and_a_queued_request_are_stopped_by_id(server, model):
    with streaming(server, model, "one", **ENDLESS) as first, streaming(server, model, "two", **ENDLESS) as second:
        time.sleep(0.5)
        for name, responses in ("two", second), ("one", first):
            call(server, model, request_id=name, stop=True)
            assert "cancelled" in str(responses.get(timeout=30)[1]).lower()
        assert call(server, model, request_id="one", text_input="Hi", max_tokens=1)


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_our_client_stops_what_it_abandons(server, scheme):
    async def abandon():
        async with AsyncClient(f"{scheme}://{getattr(server, scheme)}") as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.generate("Hi", "unary", end_id=-1), 1)
            with pytest.raises(ServerError, match="no chat format"):
                await client.generate(CHAT, "unary")

    asyncio.run(abandon())
    assert_the_seat_is_free(server, "unary")


def test_the_command(server, oracle):
    result = tidehorn(
        "generate", CHAT[0]["content"], "--chat", "--model", "smol", "--url", server.grpc, "--max-tokens", 20
    )
    assert result.stdout == oracle(CHAT)[0] + "\n"
