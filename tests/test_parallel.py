"""Models that are spread over CPU ranks, through the real server, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.families import write_family, write_lora
from tests.support import assert_close, built, call, streaming
from tidehorn_build.server import serving

# The vocabularies of 700 and 1,100 are not multiples of 8, nor is an MLP's width of 88 one of 64.
SPREADS = {
    "llama": {"tp": 2, "pp": 2},  # with biases, and an adapter
    "chatglm3": {"tp": 4},  # two ranks for each head of keys
    "mamba2": {"tp": 2},  # a group each
    "mamba2-original": {"tp": 2},  # one group between them
    "mamba": {"pp": 2},
}
PROMPT = list(range(5, 45))


def followers(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [child for child in children if "tidehorn.decoding.ranks" in child.cmdline()]


@pytest.mark.parametrize("name", SPREADS)
def test_ranks_equal_one_model_and_a_dead_one_fails_requests(tmp_path, name):
    peer, options = write_family(name, tmp_path / "source"), {"max_step_tokens": 16, "page_size": 4} | SPREADS[name]
    cases = [(peer, {}), (peer, {"beam_width": 3}), (peer, {"num_draft_tokens": 3})]
    if name == "llama":
        cases.append((write_lora(peer, tmp_path / "lora", target_modules="all-linear"), {"lora_name": "own"}))
        options["lora"] = {"own": str(tmp_path / "lora")}
    built(tmp_path / "source", tmp_path / "built", device="cpu", executor="torch", max_sequence_length=500, **options)
    shared = {"input_ids": PROMPT, "end_id": -1}

    with serving(tmp_path / "built") as server, ThreadPoolExecutor() as threads:
        wanted = shared | {"max_tokens": 9, "return_generation_logits": True}
        for (model, _), [result] in zip(
            cases, threads.map(lambda case: call(server, "model_engine", **wanted | case[1]), cases)
        ):
            for tokens, logits in zip(
                result.as_numpy("output_ids")[0].tolist(), result.as_numpy("generation_logits")[0]
            ):
                expected = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -9:].data
                assert_close(torch.tensor(logits), expected, torch.float32)
        others = followers(server)
        assert len(others) == options.get("tp", 1) * options.get("pp", 1) - 1
        if name in ("llama", "mamba"):
            with streaming(server, "model_engine", streaming=True, **shared) as responses:
                assert responses.get(timeout=60)[0]
                others[-1].kill()
                while not (error := responses.get(timeout=30)[1]):
                    pass
            assert "must be loaded again" in str(error)
            with pytest.raises(Exception, match="must be loaded again"):
                call(server, "model_engine", **shared)
    assert not psutil.wait_procs(others, timeout=10)[1]
