from itertools import product

import pytest
import torch
import transformers

from tidehorn.decoding import choice
from tidehorn.decoding.sequence import Sampling


def table(samplings):
    return torch.tensor([choice.settings(sampling) for sampling in samplings], dtype=torch.float64)


def test_kernel_draws_what_the_plain_form_draws(kernel_device):
    from tidehorn.decoding import choice_kernel

    options = product([0, 0.5, 1.7], [0, 1, 5, 10**6], [1, 0.9, 0.01], range(8 if kernel_device == "cuda" else 1))
    settings = table(Sampling(1, temperature=t, top_k=k, top_p=p, seed=seed) for t, k, p, seed in options)
    logits = (torch.randn(len(settings), 9024) * 3).half().float()  # 16-bit logits have ties
    logits[:, ::7] = -torch.inf
    indices = torch.arange(len(settings), dtype=torch.int32)
    expected = choice.choose(logits[:, :9001], indices, settings)
    logits, indices, settings = (tensor.to(kernel_device) for tensor in (logits, indices, settings))
    tokens, log_probs = choice_kernel.choose(logits.half()[:, :9001], indices, settings)
    assert tokens.tolist() == expected[0].tolist()
    torch.testing.assert_close(log_probs.cpu(), expected[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_a_token_in_range_and_no_probability(kernel_device, temperature):
    from tidehorn.decoding import choice_kernel

    logits = torch.randn(4, 100)
    logits[0], logits[1], logits[2, 5], logits[3, 7] = -torch.inf, torch.nan, torch.nan, torch.inf
    inputs = logits, torch.zeros(4, dtype=torch.int32), table([Sampling(1, temperature=temperature, top_p=0.5)] * 4)
    for choose in choice.choose, choice_kernel.choose:
        tokens, log_probs = choose(*(tensor.to(kernel_device) for tensor in inputs))
        assert all(0 <= token < 100 for token in tokens.tolist()) and not log_probs.isfinite().any()


@pytest.mark.parametrize("varying", ["seed", "index"])
def test_draws_follow_transformers_distribution(varying):
    draws, logits = 6000, torch.randn(1, 30) * 2
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(1.3),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    expected = warpers(None, logits).softmax(1)[0] * draws
    numbers = torch.arange(draws)
    seeds, indices = (numbers, numbers * 0) if varying == "seed" else (numbers * 0, numbers)
    settings = table(Sampling(1, temperature=1.3, top_k=12, top_p=0.9, seed=seed) for seed in seeds.tolist())
    counts = choice.choose(logits.expand(draws, -1), indices, settings)[0].bincount(minlength=30)
    assert torch.equal(counts > 0, expected > 0)
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 33  # chi-squared, under 12 degrees, at 0.1%
