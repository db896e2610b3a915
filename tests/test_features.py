"""Adapters, virtual tokens, drafts, logits and guides, through the real server, beside requests that use none.

Where there is a GPU they run on TensorRT.
"""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from tritonclient.utils import InferenceServerException

from tests.families import write_family, write_lora
from tests.support import CUDA, NO_LATE_KERNELS, assert_close, built, call, patch_engine
from tidehorn_build.server import serving

pytestmark = [pytest.mark.gpu] * CUDA
TEXT = "aaab aaac aaad aaab aaac aaae aaab aaac aaad aaab"
MODELS = ["llama", "mamba2-original"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """`llama` has two adapters. `drafted` is the same model with a slightly different one as its draft."""
    root = tmp_path_factory.mktemp("features")
    peers = {name: write_family(name, root / name) for name in MODELS}
    attention = {"target_modules": ["q_proj", "v_proj", "o_proj"], "r": 3, "lora_alpha": 5, "use_rslora": True}
    everything = {
        "target_modules": "all-linear",
        "r": 4,
        "rank_pattern": {"up_proj": 2},
        "alpha_pattern": {"1.mlp.down_proj": 3},
    }
    merged = {"": peers["llama"]}
    merged |= {
        name: write_lora(peers["llama"], root / name, **own) for name, own in (("first", attention), ("77", everything))
    }
    write_family("llama", root / "similar")
    write_lora(peers["llama"], root / "unused", target_modules=["o_proj"], r=2, lora_alpha=0.3).save_pretrained(
        root / "similar"
    )
    options = {
        "dtype": "float32",
        "max_batch_size": 16,
        "max_step_tokens": 16,
        "page_size": 4,
        "max_sequence_length": 200,
    }
    options |= {"memory_budget": "100MB", "executor": "tensorrt" if CUDA else "onnxruntime"}
    built(root / "llama", root / "built", "llama", lora={name: str(root / name) for name in ("first", "77")}, **options)
    options["executor"] = "torch"
    built(root / "mamba2-original", root / "built", "mamba2-original", **options)
    built(root / "llama", root / "built", "drafted", draft=str(root / "similar"), **options)
    for folder in (root / "built").glob("*_engine/1") if CUDA else ():
        patch_engine(folder, NO_LATE_KERNELS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "llama")
    with serving(root / "built") as server:
        yield SimpleNamespace(server=server, peers=peers, merged=merged, ids=tokenizer(TEXT).input_ids)


def ask(world, model, **inputs):
    inputs = {"max_tokens": 12, "end_id": -1} | ({} if "_engine" in model else {"text_input": TEXT}) | inputs
    [result] = call(world.server, model, **{name: value for name, value in inputs.items() if value is not None})
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def together(world, model, requests):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda inputs: ask(world, model, **inputs), requests))


def continuation(model, embeddings, count=12):
    """transformers' greedy logits, for the prompt and for `count` tokens."""
    with torch.inference_mode():
        for _ in range(count):
            logits = model(inputs_embeds=embeddings[None]).logits[0]
            embeddings = torch.cat([embeddings, model.get_input_embeddings()(logits[-1:].argmax(1))])
    return logits[: len(logits) + 1 - count], logits[-count:]


def embedded(model, ids):
    return model.get_input_embeddings().weight.data[ids]


def seed(number):
    return np.full((1, 1), number, np.uint64)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("extra", [{}, {"num_draft_tokens": 3}])
def test_logits_are_transformers(world, model, extra):
    wanted = {"return_context_logits": True, "return_generation_logits": True} | extra
    plain, *results = together(world, model, [{}, wanted, wanted])  # the second would find the first's pages
    context, generation = continuation(world.peers[model], embedded(world.peers[model], world.ids))
    for result in *results, ask(world, model, **wanted):
        assert_close(torch.tensor(result["context_logits"]), context[None], torch.float32)
        assert_close(torch.tensor(result["generation_logits"]), generation[None, None], torch.float32)
        assert result["text_output"] == plain["text_output"] and not plain["context_logits"].size


def test_rows_and_sequences_are_padded_and_streams_end_with_their_logits(world):
    ids, wanted = np.array([[5, 6, 7], [8, 9, 0]], np.int32), np.ones((2, 1), bool)
    inputs = {"input_ids": ids, "input_lengths": np.array([[3], [2]], np.int32), "streaming": wanted}
    inputs |= {name: np.full((2, 1), 2, np.int32) for name in ("num_return_sequences", "max_tokens")}
    *_, last = call(world.server, "llama_engine", return_context_logits=wanted, **inputs)
    expected = world.peers["llama"](torch.tensor(ids).long()).logits.data
    expected[1, 2] = 0
    assert_close(torch.tensor(last.as_numpy("context_logits")), expected, torch.float32)


def test_each_beam_has_its_own_logits(world):
    result = ask(world, "llama_engine", input_ids=world.ids, beam_width=3, return_generation_logits=True)
    for tokens, logits in zip(result["output_ids"][0].tolist(), result["generation_logits"][0], strict=True):
        expected = world.peers["llama"](torch.tensor([world.ids + tokens[:-1]])).logits[0, -12:].data
        assert_close(torch.tensor(logits), expected, torch.float32)


def test_adapters_equal_pefts_merged_models_and_share_no_pages(world):
    requests = [{}, {"lora_name": "first"}, {"lora_name": "77"}, {"lora_task_id": seed(0)}, {"lora_task_id": seed(77)}]
    for _ in range(2):  # the second time, each finds pages with its tokens under every adapter
        results = together(world, "llama", [inputs | {"return_generation_logits": True} for inputs in requests])
        for name, result in zip(["", "first", "77", "first", "77"], results):
            _, expected = continuation(world.merged[name], embedded(world.merged[name], world.ids))
            assert_close(torch.tensor(result["generation_logits"][0, 0]), expected, torch.float32)
    assert len({result["text_output"][0] for result in results}) == 3


@pytest.mark.parametrize("model", MODELS)
def test_virtual_tokens_equal_inputs_embeds(world, model):
    peer, tables = world.peers[model], (torch.randn(2, 21, 64) / 8).half()  # longer than a step and than a page
    requests = [{"prompt_embedding_table": table[None].numpy(), "return_generation_logits": True} for table in tables]
    results = together(world, model, [{}, requests[0]])[1:] + together(world, model, [requests[1], {}])[:1]
    for table, result in zip(tables, results):
        _, expected = continuation(peer, torch.cat([table.float(), embedded(peer, world.ids)]))
        assert_close(torch.tensor(result["generation_logits"][0, 0]), expected, torch.float32)
    size = peer.config.vocab_size
    result = ask(world, f"{model}_engine", input_ids=[5, size + 2, 6], prompt_vocab_size=3, **requests[0])
    mixed = torch.cat([embedded(peer, [5]), tables[0, 2:3].float(), embedded(peer, [6])])
    assert result["output_ids"][0, 0].tolist() == continuation(peer, mixed)[1].argmax(1).tolist()


@pytest.mark.parametrize("model", [*MODELS, "drafted"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 3, "seed": seed(5), "frequency_penalty": 0.1}])
def test_drafts_change_no_token(world, model, sampling):
    shared = {"input_ids": world.ids, "max_tokens": 40} | sampling
    [[expected]] = ask(world, f"{model}_engine", num_draft_tokens=0, **shared)["output_ids"].tolist()
    wrong = [token + (index % 5 == 3) for index, token in enumerate(expected)]
    drafts = [
        {"num_draft_tokens": 4},
        {"num_draft_tokens": 0},
        {"draft_input_ids": expected},
        {"draft_input_ids": wrong},
    ]
    drafts += [{"draft_input_ids": [*wrong, -1, *expected[:9], -1, expected[0], 1, 2], "num_draft_tokens": 6}]
    for requests in drafts, drafts[-1:], drafts * 3:  # with seats to spare for a tree, and without
        for result in together(world, f"{model}_engine", [shared | inputs for inputs in requests]):
            assert result["output_ids"][0, 0].tolist() == expected


def test_sampling_with_drafts_has_the_models_distribution(world):
    """The first token is never drafted, so this counts the second and third."""
    peer, options = world.peers["llama"], {"input_ids": world.ids, "max_tokens": 4, "temperature": 1.0, "top_k": 2}
    results = together(
        world, "drafted_engine", [options | {"num_return_sequences": 16, "seed": seed(16 * n)} for n in range(25)]
    )
    counts = Counter(tuple(tokens[:3]) for result in results for tokens in result["output_ids"][0].tolist())
    chances = {(): 1.0}
    for _ in range(3):
        tops = {
            start: peer(torch.tensor([world.ids + list(start)])).logits[0, -1].data.double().topk(2)
            for start in chances
        }
        chances = {
            (*start, token): chances[start] * chance
            for start, top in tops.items()
            for token, chance in zip(top.indices.tolist(), top.values.softmax(0).tolist())
        }
    assert counts.keys() <= chances.keys()
    chi_square = sum((counts[key] - 400 * chance) ** 2 / (400 * chance) for key, chance in chances.items())
    assert chi_square < 18.5  # the 99th percentile, for 7 degrees of freedom


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tide": {"enum": ["high", "löw"]},
        "hour": {"type": "integer", "minimum": 0, "maximum": 23},
    },
    "required": ["name", "tide", "hour"],
    "additionalProperties": False,
}
GUIDES = {
    "json_schema": (json.dumps(SCHEMA), lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "regex": (r"[a-f]{2,5}-[0-9]{3}", re.compile(r"[a-f]{2,5}-[0-9]{3}").fullmatch),
    "ebnf_grammar": ('root ::= "(" [0-9] ("+" [0-9])? ")"', re.compile(r"\([0-9](\+[0-9])?\)").fullmatch),
    "json": ("", lambda text: isinstance(json.loads(text), dict)),
}


@pytest.mark.parametrize("kind", GUIDES)
def test_a_hundred_guided_samples_are_valid(world, kind):
    guide, valid = GUIDES[kind]
    options = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide, "end_id": None, "max_tokens": 150}
    options |= {"temperature": 1.0, "num_return_sequences": 10}
    if kind == "json":  # random weights have to be urged to close what they open
        options |= {"embedding_bias_words": ['"}'], "embedding_bias_weights": [7.0]}
    requests = [options | {"seed": seed(10 * n), "num_draft_tokens": 3 * (n < 2)} for n in range(10)]
    plain, *results = together(world, "llama", [{}, *requests])
    texts = [text.decode() for result in results for text in result["text_output"]]
    assert len(texts) == 100 and all(map(valid, texts)) and len(set(texts)) > 20
    assert plain["text_output"] == ask(world, "llama")["text_output"]
    if kind == "regex":
        beams = ask(world, "mamba2-original", **options | {"beam_width": 3, "num_return_sequences": 3})
        assert all(valid(text.decode()) for text in beams["text_output"])


@pytest.mark.parametrize(
    "inputs, cause",
    [
        ({"lora_name": "second"}, "this model has first, 77"),
        ({"lora_name": "first", "lora_task_id": seed(77)}, "different adapters"),
        ({"prompt_embedding_table": np.ones((1, 2, 63), np.float16)}, "64 wide"),
        ({"prompt_embedding_table": np.full((1, 2, 64), np.nan, np.float16)}, "not finite"),
        ({"prompt_vocab_size": 3}, "prompt_vocab_size is 3"),
        ({"num_draft_tokens": 99}, "num_draft_tokens"),
        ({"num_draft_tokens": 2, "beam_width": 2}, "beam_width cannot go with"),
        ({"draft_input_ids": [700]}, "beyond the vocabulary"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(", "end_id": None}, "not a valid regex"),
        (
            {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": "{", "end_id": None},
            "not a valid json",
        ),
        ({"guided_decoding_guide_type": "yaml"}, "guided_decoding_guide_type"),
        ({"guided_decoding_guide_type": "json"}, "end_id cannot be -1"),
        ({"return_generation_logits": True, "max_tokens": 10**6}, "the limit is 256"),
    ],
)
def test_bad_input_names_its_cause(world, inputs, cause):
    with pytest.raises(InferenceServerException, match=cause):
        ask(world, "llama", **inputs)
