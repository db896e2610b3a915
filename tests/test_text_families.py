"""Each text family against transformers, from its real layout."""

import asyncio
import random

import pytest
import torch

from benchmarks.text import text_logit_error
from tests.families import FAMILIES, edit_config, write_family
from tests.support import CUDA, TOLERANCE, built
from tidehorn.decoding.beams import beam_search
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.pool import Pool
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.device import Device
from tidehorn.errors import TidehornError
from tidehorn.network import Network

# Older releases of transformers normalise Mamba2's groups together, so the GPU tests use the model with one group.
MAIN = ["llama", "chatglm3", "mamba", "mamba2-original"]
PROMPTS = [random.Random(length).choices(range(690), k=length) for length in (2, 300, 1, 41)]


def load(name, tmp_path, device="cpu", executor="torch", dtype="float32", tuned=False, **limits):
    peer = write_family(name, tmp_path / "source")
    limits = {
        "max_batch_size": 3,
        "max_step_tokens": 16 if device == "cuda" else 96,
        "max_sequence_length": 400,
    } | limits
    folder = built(tmp_path / "source", tmp_path / "built", device=device, executor=executor, dtype=dtype, **limits)
    network = Network(folder, Device(device, tuned))
    for state in network.states.values():
        state.fill_(torch.nan)
    return Decoder(network, []), peer


def generate(decoder, *prompts):
    sequences = [Sequence(list(prompt), Sampling(12)) for prompt in prompts]
    asyncio.run(decoder.generate(*sequences))
    return [sequence.output for sequence in sequences]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_and_owe_nothing_to_other_requests(tmp_path, name):
    decoder, peer = load(name, tmp_path)
    [alone] = generate(decoder, PROMPTS[0])
    assert text_logit_error(decoder, peer, PROMPTS, 8) < TOLERANCE[torch.float32]  # four prompts in three seats
    assert generate(decoder, PROMPTS[1], PROMPTS[0])[1] == alone and len(set(alone)) > 3


@pytest.mark.parametrize("name", MAIN)
def test_those_logits_depend_on_the_carried_state(tmp_path, name):
    decoder, peer = load(name, tmp_path)
    network, run = decoder.runner.network, decoder.runner.run

    def forgetting(step):
        for key, state in network.states.items():
            if "conv" not in key:
                state.zero_()
        return run(step)

    decoder.runner.run = forgetting
    assert text_logit_error(decoder, peer, PROMPTS, 8) > 100 * TOLERANCE[torch.float32]


GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    "name, device, executor, dtype",
    [
        ("chatglm3", "cpu", "onnxruntime", "float16"),
        ("qwen3", "cpu", "onnxruntime", "float32"),
        ("mamba", "cpu", "onnxruntime", "float32"),
        ("mamba2", "cpu", "onnxruntime", "bfloat16"),
        ("llama", "cpu", "torch", "bfloat16"),
        *(pytest.param(name, "cuda", "torch", "float32", marks=GPU) for name in MAIN),
        *(pytest.param(name, "cuda", "tensorrt", "float16", marks=GPU) for name in MAIN),
        *(pytest.param("qwen3", "cuda", executor, "float16", marks=GPU) for executor in ("torch", "tensorrt")),
        pytest.param("qwen2", "cuda", "tensorrt", "float32", marks=GPU),
        pytest.param("mamba2-original", "cuda", "auto", "bfloat16", marks=GPU),
    ],
)
def test_executors_and_dtypes(tmp_path, name, device, executor, dtype):
    decoder, peer = load(name, tmp_path, device, executor, dtype)
    for prompts in PROMPTS, PROMPTS[:1]:
        assert text_logit_error(decoder, peer, prompts, 8) < 4 * TOLERANCE[getattr(torch, dtype)]


@pytest.mark.skipif(CUDA, reason="needs the interpreter")
@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_the_gpu_path_when_interpreted(tmp_path, name):
    decoder, peer = load(name, tmp_path, tuned=True, max_step_tokens=4, max_batch_size=1)
    assert text_logit_error(decoder, peer, PROMPTS[:1], 2) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("name", ["llama", "mamba2-original"])
def test_beams_are_transformers_beams(tmp_path, name, device):
    decoder, peer = load(name, tmp_path, device, max_batch_size=7, page_size=4)
    end = generate(decoder, PROMPTS[3])[0][5]
    cases = [(PROMPTS[3], 4, 1.0), (PROMPTS[0], 3, 0.5), (PROMPTS[3], 2, 2.0)]

    async def search():
        sampling = Sampling(10, end_tokens=(end,), branching=True)
        return await asyncio.gather(
            *(beam_search(decoder, Sequence(prompt, sampling), *rest) for prompt, *rest in cases)
        )

    for (prompt, width, penalty), found in zip(cases, asyncio.run(search())):
        options = {"num_beams": width, "num_return_sequences": width, "length_penalty": penalty, "eos_token_id": end}
        expected = peer.generate(
            torch.tensor([prompt]), max_new_tokens=10, return_dict_in_generate=True, output_scores=True, **options
        )
        for ours, theirs in zip(found, expected.sequences[:, len(prompt) :].tolist(), strict=True):
            assert ours.output == theirs[: len(ours.output)]
        assert [ours.score for ours in found] == pytest.approx(expected.sequences_scores.tolist(), rel=1e-4)
    scheduler = decoder.scheduler
    assert scheduler.pages.available == scheduler.pages.size and scheduler.seats.available == 7


@pytest.mark.parametrize(
    "name, changes, cause",
    [
        ("chatglm2", {"position_encoding_2d": True}, "first ChatGLM-6B"),
        ("chatglm2", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"mlp_bias": False}, "down_proj.bias"),
        ("mamba-original", {"attn_layer_idx": [1]}, "attn_layer_idx"),
        ("mamba-original", {"rms_norm": False}, "no weight backbone.layers.0.norm.bias"),
    ],
)
def test_what_is_not_built_is_named(tmp_path, name, changes, cause):
    write_family(name, tmp_path / "source")
    edit_config(tmp_path / "source", **changes)
    with pytest.raises(TidehornError, match=cause):
        built(tmp_path / "source", tmp_path / "built", device="cpu")


def test_preemption_and_prefix_reuse_change_no_token(tmp_path, monkeypatch):
    prompts = [PROMPTS[3] + [last] for last in range(3)]
    roomy, _ = load("llama", tmp_path / "roomy", page_size=4)
    tight, _ = load("llama", tmp_path / "tight", page_size=4)
    tight.scheduler.pages, steps, run = Pool(17), [], tight.runner.start
    monkeypatch.setattr(tight.runner, "start", lambda step: steps.append(step) or run(step))
    assert generate(tight, *prompts) == [generate(roomy, prompt)[0] for prompt in prompts]
    assert sum(len(step.admitted) for step in steps) > 3  # some were seated again
    assert sum(step.tokens for step in steps) < 100  # each alone computes 53
