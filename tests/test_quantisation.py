"""Every format in every family, against transformers with the same rounded weights, and then on real ones."""

import asyncio

import onnx
import pytest
import torch

from benchmarks import accuracy
from benchmarks.checkpoints import WHISPER_TINY, random_model, write_whisper
from benchmarks.parity import relative_error, round_weights
from benchmarks.speech import PROMPT, whisper_logit_error
from benchmarks.text import text_logit_error
from tests.families import write_family
from tests.support import (
    CUDA,
    NO_LATE_KERNELS,
    SMOLLM,
    built,
    checkpoint,
    patch_engine,
    tidehorn,
    whisper_oracle,
    word_error_rate,
)
from tests.test_plans import check_plans
from tests.test_text_families import GPU, PROMPTS
from tidehorn.decoding.decoder import Decoder
from tidehorn.device import Device
from tidehorn.errors import TidehornError
from tidehorn.executors.eager import Eager
from tidehorn.network import Network
from tidehorn.program import Block, Call, Spec
from tidehorn.quantised import CpuInt8Linear, Fp8Linear, Int4Linear, Int8Linear, PlanInt8Linear
from tidehorn.speech.engine import SpeechEngine
from tidehorn_build import quantisation
from tidehorn_build.server import serving

LIMITS = {"max_batch_size": 3, "max_step_tokens": 16, "max_sequence_length": 400}


@pytest.fixture
def narrow(monkeypatch):
    """Lets the small test models be quantised."""
    monkeypatch.setattr(quantisation, "NARROWEST", 64)
    monkeypatch.setattr(quantisation, "FP8_PRODUCTS", slice(1, None))


@pytest.mark.parametrize(
    "product, loss", [(Int8Linear(), 0.008), (CpuInt8Linear(), 0.008), (Fp8Linear(), 0.03), (Int4Linear(), 0.11)]
)
def test_weights_come_back_within_their_formats_precision(product, loss):
    weight = torch.randn(32, 256) * torch.logspace(-4, 2, 32)[:, None]
    weight[0] = 0
    restored = product.decode(*product.encode(weight, torch.float16))
    assert not restored[0].any() and max(map(relative_error, restored[1:], weight[1:])) < 1.3 * loss


def gpu(name, quantize, error, **options):
    return [
        pytest.param(
            name,
            {"device": "cuda", "executor": executor, "quantize": quantize} | options,
            error,
            marks=GPU,
            id=f"{name}-{quantize}-{executor}",
        )
        for executor in ("torch", "tensorrt")
    ]


@pytest.mark.parametrize(
    "name, options, error",
    [
        ("llama", {"quantize": "int4", "kv_cache": "int8"}, 0.05),
        ("chatglm3", {"quantize": "fp8", "kv_cache": "fp8", "executor": "onnxruntime"}, 0.3),
        ("qwen2", {"quantize": "int4", "executor": "torch"}, 0.03),
        ("mamba2-original", {"quantize": "int4", "state_dtype": "float16", "executor": "torch"}, 0.04),
        ("mamba", {"quantize": "int8", "state_dtype": "float16"}, 0.08),
        ("mamba2", {"quantize": "int8", "state_dtype": "bfloat16", "executor": "torch"}, 0.08),
        *gpu("llama", "int8", 0.05, kv_cache="int8"),
        *gpu("chatglm3", "int4", 0.06, dtype="bfloat16"),
        *gpu("mamba", "fp8", 0.2, state_dtype="float16"),
        *gpu("mamba2-original", "int4", 0.02, state_dtype="float16"),
    ],
)
def test_text_families(tmp_path, narrow, name, options, error):
    peer, options = write_family(name, tmp_path / "source"), {"device": "cpu"} | options
    network = Network(built(tmp_path / "source", tmp_path / "built", **LIMITS | options), Device(options["device"]))
    assert any(weight.itemsize == 1 for weight in network.weights.values())
    decoder, peer = Decoder(network, []), round_weights(peer, network)
    for prompts in PROMPTS[2:], PROMPTS[:1]:
        assert text_logit_error(decoder, peer, prompts, 20) < error


def test_the_int8_that_plans_get_gives_the_same_logits(tmp_path, narrow, monkeypatch):
    """ONNX Runtime runs their ONNX here, and the GPU's cases above run the plans."""
    monkeypatch.setitem(quantisation.PRODUCTS, "cpu", quantisation.PRODUCTS["tensorrt"])
    peer = write_family("qwen2", tmp_path / "source")
    network = Network(built(tmp_path / "source", tmp_path, device="cpu", quantize="int8", **LIMITS), Device("cpu"))
    weight = peer.get_output_embeddings().weight.data
    assert torch.equal(*(each.decode(*each.encode(weight, torch.float32)) for each in (PlanInt8Linear(), Int8Linear())))
    assert text_logit_error(Decoder(network, []), round_weights(peer, network), PROMPTS[:1], 4) < 1e-3


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_each_format_builds_as_a_plan_with_q_and_dq_nodes(tmp_path, narrow, quantize):
    write_family("mamba2", tmp_path / "source")
    limits = {"max_batch_size": 1, "max_step_tokens": 16}
    folder = built(tmp_path / "source", tmp_path, device="cuda", executor="tensorrt", quantize=quantize, **limits)
    check_plans(folder)
    nodes = {node.op_type for path in folder.glob("blocks/*.onnx") for node in onnx.load(path).graph.node}
    assert "DequantizeLinear" in nodes and ("QuantizeLinear" in nodes) == (quantize == "fp8")
    shown = tidehorn("inspect", "--repository", tmp_path).stdout
    assert ("PlanInt8Linear" in shown) == (quantize != "fp8")  # INT4's head has 8 bits
    assert (
        f'quantize = "{quantize}"' in shown and f"{quantize.title()}Linear" in shown and "tensorrt for 1, 16" in shown
    )


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("mamba", {"kv_cache": "int8"}, "no keys and values"),
        ("llama", {"state_dtype": "float16"}, "no recurrent state"),
        ("llama", {"quantize": "int8"}, "None of this model's matrices"),
        ("llama", {"quantize": "int8", "device": "cuda", "dtype": "float32"}, "float16 or bfloat16"),
    ],
)
def test_a_format_that_cannot_apply_is_refused(tmp_path, name, options, cause):
    write_family(name, tmp_path / "source")
    with pytest.raises(TidehornError, match=cause):
        built(tmp_path / "source", tmp_path / "built", **{"device": "cpu"} | options)


@pytest.mark.parametrize("quantize, executor, error", [("int4", "torch", 0.02), ("fp8", "onnxruntime", 0.1)])
def test_whisper_in_8_bits(tmp_path, narrow, quantize, executor, error):
    geometry = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.1, "encoder_attention_heads": 1}
    peer = random_model("cpu", torch.float32, **WHISPER_TINY | geometry | {"decoder_attention_heads": 1})
    write_whisper(peer, tmp_path / "source")
    folder = built(tmp_path / "source", tmp_path, device="cpu", executor=executor, quantize=quantize, kv_cache="int8")
    network = Network(folder, Device("cpu"))
    window = torch.randint(-999, 999, [9000], dtype=torch.int16).numpy()
    assert whisper_logit_error(SpeechEngine(network), round_weights(peer, network), [window], [PROMPT], 3) < error


@pytest.mark.skipif(CUDA, reason="the GPU has its own cases")
def test_smollm_keeps_its_perplexity_in_int8(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = built(checkpoint(SMOLLM), tmp_path, device="cpu", quantize="int8", kv_cache="int8")
    texts = torch.tensor(accuracy.passages(folder, 3))
    with torch.inference_mode():
        loss = AutoModelForCausalLM.from_pretrained(checkpoint(SMOLLM), dtype=torch.float32)(texts, labels=texts).loss
    assert accuracy.perplexity(folder, texts.tolist()) == pytest.approx(float(loss.exp()), rel=0.025)


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"device": "cpu", "quantize": "int8", "kv_cache": "int8"}, 0.99),
        *(
            pytest.param(
                {"quantize": quantize, "kv_cache": cache, "executor": executor},
                kept,
                marks=GPU,
                id=f"{quantize}-{executor}",
            )
            for quantize, cache, kept in (("int8", "fp8", 0.99), ("fp8", "int8", 0.98), ("int4", None, 0.93))
            for executor in ("torch", "tensorrt")
        ),
    ],
)
def test_whisper_tiny_keeps_its_word_accuracy(tmp_path, librispeech, full, options, kept):
    clips, source = librispeech if CUDA else librispeech[::4], checkpoint("openai/whisper-tiny")
    if not (CUDA or full):  # each of so few words is most of 1%
        clips, kept = librispeech[::12], 0.96
    paths, truths = [clip["path"] for clip in clips], [clip["text"] for clip in clips]
    folder = built(source, tmp_path, max_batch_size=16, max_step_tokens=64, memory_budget="2GiB", **options)
    patch_engine(folder, NO_LATE_KERNELS * CUDA)
    with serving(tmp_path) as server:
        # With INT4 weights one clip loops, in transformers too, so that build gets the retries that users get.
        temperature = None if options["quantize"] == "int4" else 0
        ours, _ = asyncio.run(accuracy.transcribe(server.grpc, paths, temperature=temperature))
        alone, _ = asyncio.run(accuracy.transcribe(server.grpc, paths[:8], clients=1)) if CUDA else (ours[:8], 0)
    _, theirs = whisper_oracle(source, paths, "cuda" if CUDA else "cpu", language="en")
    rates = [word_error_rate(truths, texts) for texts in (ours, theirs)]
    print(f"{options}: WER {rates[0]:.2f}%, and {rates[1]:.2f}% for transformers")
    assert 100 - rates[0] >= kept * (100 - rates[1]) and word_error_rate(truths[:8], alone) < 2 * rates[1]


@pytest.mark.skipif(CUDA, reason="needs the interpreter")
def test_one_token_in_fp8_after_an_activation():
    """The fused executor hands FP8 from kernel to kernel, but its one-token product makes its own."""
    from tidehorn.executors.fused import Fused

    specs = {"x": Spec(dtype="float16", shape=(64,))}
    block = Block(
        inputs=specs,
        weights={"w": Spec(dtype="float8_e4m3fn", shape=(16, 64)), "s": Spec(dtype="float32", shape=(16,))},
        outputs={"y": Spec(dtype="float16", shape=(16,))},
        calls=[
            Call(operator="Activation", settings={"kind": "gelu"}, inputs=["x"], output="v"),
            Call(operator="Fp8Linear", settings={}, inputs=["v", "w", None, "s"], output="y"),
        ],
    )
    x, weights = torch.randn(1, 64).half(), Fp8Linear().encode(torch.randn(16, 64), torch.half)
    assert relative_error(*(kind(block).bind(weights)(x)[0] for kind in (Fused, Eager))) < 0.02
