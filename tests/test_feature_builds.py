"""The features that a model is built with: Whisper's adapters, windows and sinks, draft models, and their refusals."""

import asyncio

import pytest
import torch
import transformers

from benchmarks import accuracy
from benchmarks.parity import decode_with_logits
from tests.families import write_family, write_lora
from tests.support import CLIP, CUDA, SMOLLM, assert_close, built, checkpoint, tidehorn, whisper_oracle
from tests.test_text_families import GPU, PROMPTS, load
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.device import Device
from tidehorn.errors import TidehornError
from tidehorn.manifest import Manifest, engine_folder
from tidehorn.network import Network
from tidehorn.text.engine import TextEngine
from tidehorn.text.job import Job
from tidehorn_build.server import serving
from tidehorn_client import AsyncClient

DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


@pytest.mark.parametrize("device", DEVICES)
def test_whisper_with_an_adapter_equals_the_merged_model(tmp_path, device):
    source = checkpoint("openai/whisper-tiny")
    base = transformers.WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
    merged = write_lora(base, tmp_path / "lora", target_modules=["k_proj", "v_proj", "fc1"], r=4, lora_alpha=1)
    merged.save_pretrained(tmp_path / "merged")
    transformers.WhisperProcessor.from_pretrained(source).save_pretrained(tmp_path / "merged")
    options = {"device": device, "dtype": "float32", "executor": "tensorrt" if device == "cuda" else "torch"}
    built(
        source,
        tmp_path / "built",
        lora={"own": str(tmp_path / "lora")},
        max_batch_size=2,
        max_step_tokens=16,
        **options,
    )

    built(tmp_path / "merged", tmp_path / "built", "merged", device="cpu", executor="torch")

    async def transcribe(url):
        async with AsyncClient(url) as client:
            cases = ("model", None), ("model", "own"), ("merged", None)
            return await asyncio.gather(*(client.transcribe(CLIP, model, lora_name=name) for model, name in cases))

    with serving(tmp_path / "built") as server:
        plain, adapted, whole = (result.segments[0] for result in asyncio.run(transcribe(server.grpc)))
    assert [plain.tokens, adapted.tokens] == [
        whisper_oracle(each, [CLIP])[0][0] for each in (source, tmp_path / "merged")
    ]
    assert abs(adapted.avg_logprob - whole.avg_logprob) < 1e-4 < abs(adapted.avg_logprob - plain.avg_logprob) / 20


def masked_logits(peer, tokens, windows, sinks):
    """transformers' layers around attention that is written out a query at a time, with positions within its cache."""

    def attention(layer, queries, keys, values, *arguments, **options):
        window, mixed = windows[layer.layer_idx % len(windows)] or len(tokens), []
        keys, values = (each.repeat_interleave(layer.num_key_value_groups, 1) for each in (keys, values))
        for place in range(len(tokens)):
            seen = [index for index in range(place + 1) if index < sinks or index > place - window]
            cos, sin = peer.model.rotary_emb(keys, torch.arange(len(seen))[None])
            turned = (each * cos + rotate_half(each) * sin for each in (queries[:, :, seen], keys[:, :, seen]))
            mixed.append(
                torch.nn.functional.scaled_dot_product_attention(
                    next(turned)[:, :, -1:], next(turned), values[:, :, seen]
                )
            )
        return torch.cat(mixed, 2).transpose(1, 2), None

    rotate_half = transformers.models.llama.modeling_llama.rotate_half
    transformers.AttentionInterface.register("written_out", attention)
    peer.set_attn_implementation("written_out")
    with torch.inference_mode():  # at position 0 nothing is turned
        return peer(torch.tensor([tokens]), position_ids=torch.zeros(1, len(tokens), dtype=torch.long)).logits[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("windows, sinks", [([21], 3), ([9, 0], 0), ([30, 7], 0)])
def test_windows_and_sinks_equal_a_masked_reference(tmp_path, device, windows, sinks):
    length = 600 if all(windows) else 400  # the model has 512 positions
    options = {"attention_window": windows, "sink_tokens": sinks, "page_size": 4, "max_step_tokens": 16}
    decoder, peer = load("llama", tmp_path, device, max_sequence_length=length, **options)
    prompts = [(PROMPTS[1] * 2)[: length - 40], PROMPTS[0]]
    sequences = [Sequence(list(prompt), Sampling(30)) for prompt in prompts]
    for sequence, logits in zip(sequences, decode_with_logits(decoder, sequences)):
        expected = masked_logits(peer, sequence.tokens[:-1], windows, sinks)[-30:]
        assert_close(logits, expected, torch.float16)
    pages = decoder.scheduler.pages
    assert pages.available == pages.size and (pages.size < 60) == all(windows)


@pytest.mark.skipif(CUDA, reason="the CPU shows this as well")
def test_smollm_stays_flat_at_four_times_its_window_only_with_sinks(tmp_path):
    losses = {}
    for sinks in 4, 0:
        folder = built(checkpoint(SMOLLM), tmp_path, executor="torch", attention_window=256, sink_tokens=sinks)
        # One passage four times. The window is shorter than it, so no copy can see the one before.
        [passage] = accuracy.passages(folder, 1)
        losses[sinks] = accuracy.losses(folder, [passage[:1] + passage[1:301] * 4]).view(4, -1)[:, 30:].mean(1).exp()
    print("perplexity of each quarter, by sinks:", losses)
    assert losses[4][1:].max() < 1.1 * losses[4][0] and losses[0][1:].min() > 1.5 * losses[4][1:].max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mistral", "mamba"])
def test_a_model_accepts_every_draft_from_itself(tmp_path, name, device):
    write_family(name, tmp_path / "source")
    options = {"device": device, "executor": "torch", "dtype": "float32", "max_batch_size": 8, "max_step_tokens": 16}
    folder = built(tmp_path / "source", tmp_path, draft=str(tmp_path / "source"), max_sequence_length=200, **options)
    engine = TextEngine(Network(folder, Device(device)))

    async def generate():
        job = {"tokens": PROMPTS[3], "max_tokens": 101, "end_id": -1, "temperature": 1, "seed": 3}
        return await asyncio.gather(*(engine.generate(Job(**job, num_draft_tokens=count)) for count in (0, None)))

    [plain], [drafted] = asyncio.run(generate())
    assert drafted.tokens == plain.tokens
    assert engine.tally.counts["drafted_tokens"] == engine.tally.counts["accepted_tokens"] == 80
    for pool in (
        pool
        for decoder in (engine.decoder, engine.drafter)
        for pool in (decoder.scheduler.seats, decoder.scheduler.pages)
    ):
        assert pool.available == pool.size


def test_the_flags_reach_the_build(tmp_path):
    write_lora(write_family("llama", tmp_path / "source"), tmp_path / "my löra", target_modules=["o_proj"])
    flags = [
        "--lora",
        f"a={tmp_path / 'my löra'}",
        "--attention-window",
        8,
        "--attention-window",
        9,
        "--sink-tokens",
        2,
    ]
    result = tidehorn(
        "build", tmp_path / "source", "--repository", tmp_path, "--name", "m", "--executor", "torch", *flags
    )
    assert result.returncode == 0, result.stderr
    folder = engine_folder(tmp_path, "m")
    assert Manifest.read(folder).adapters == ["a"] and '"reach":[9,2]' in (folder / "program.json").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("mamba", {"attention_window": 8}, "rotary attention"),
        ("mamba", {"tp": 2}, "Mamba cannot be built with tp"),
        ("llama", {"tp": 3}, "cannot divide 4 attention heads in 2 groups"),
        ("llama", {"pp": 9}, "too few layers"),
        ("llama", {"attention_window": [8, 0], "max_sequence_length": 600}, "only 512 positions"),
        ("chatglm3", {"draft": "llama"}, "with 1100 tokens"),
        ("chatglm3", {"lora": "plain"}, "not a projection in this model"),
        ("mistral", {"lora": "plain"}, "for another model"),
        ("llama", {"lora": "dora"}, "use_dora"),
        ("llama", {"lora": "head"}, "LoRA pairs alone"),
    ],
)
def test_what_a_family_cannot_do_is_named(tmp_path, name, options, cause):
    write_family(name, tmp_path / "source")
    kind = {"dora": {"use_dora": True}, "head": {"modules_to_save": ["lm_head"]}}.get(options.get("lora"), {})
    write_lora(write_family("llama", tmp_path / "llama"), tmp_path / "lora", target_modules=["q_proj"], **kind)
    paths = {"draft": str(tmp_path / "llama"), "lora": {"a": str(tmp_path / "lora")}}
    with pytest.raises(TidehornError, match=cause):
        built(
            tmp_path / "source",
            tmp_path / "built",
            device="cpu",
            executor="torch",
            **{key: paths.get(key, value) for key, value in options.items()},
        )
