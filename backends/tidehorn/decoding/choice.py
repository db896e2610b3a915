"""Chooses each row's token.

A draw is the largest of logit / temperature plus Gumbel noise. The noise is a hash of the seed, the token's index in
the output and its id, so it owes nothing to the rest of the batch, and rounding in the logits seldom changes a draw.
"""

from collections.abc import Sequence
from hashlib import blake2b

from torch import Tensor

from tidehorn.decoding.sequence import Sampling

WIDTH = 4
GOLDEN, MIX_A, MIX_B = 0x9E3779B9, 0x7FEB352D, 0x846CA68B  # the multipliers are Chris Wellons's lowbias32
WORD = 0xFFFFFFFF


def settings(sampling: Sampling) -> Sequence[float]:
    key = int.from_bytes(blake2b(str(sampling.seed).encode(), digest_size=4).digest())
    temperature = sampling.temperature if sampling.temperature > 1e-6 else 0  # dividing by less could overflow
    return temperature, sampling.top_k, sampling.top_p, key


def _mix(x: Tensor) -> Tensor:
    x = x & WORD
    x = (x ^ x >> 16) * MIX_A & WORD
    x = (x ^ x >> 15) * MIX_B & WORD
    return x ^ x >> 16


def _draw(logits: Tensor, index: Tensor, temperature: float, top_k: float, top_p: float, key: float) -> Tensor:
    scaled = (logits - logits.max()) / temperature
    if 0 < top_k < len(logits):
        scaled = scaled.masked_fill(logits < logits.topk(int(top_k)).values[-1], float("-inf"))
    # Tokens with under (1 - top_p) / count each cannot all together make up what the nucleus leaves out.
    weights = scaled.softmax(0)
    [ids] = (~(weights <= (1 - top_p) / len(logits) / 2)).nonzero().T
    scaled = scaled[ids]
    if top_p < 1:
        ranked, order = scaled.sort(descending=True)
        last = (weights[ids[order]].cumsum(0)[:-1] < top_p).sum()
        scaled = scaled.masked_fill(scaled < ranked[last], float("-inf"))
    stream = _mix(int(key) + index.long() * GOLDEN)
    uniform = ((_mix(stream + ids * GOLDEN) >> 9) + 0.5) / (1 << 23)
    return ids[(scaled - (-uniform.log()).log()).argmax()]


def choose(logits: Tensor, indices: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens, and their log-probabilities before temperature and truncation."""
    logits = logits.float()
    tokens = logits.argmax(1)
    for row, numbers in enumerate(settings.tolist()):
        if numbers[0] > 0:
            tokens[row] = _draw(logits[row], indices[row], *numbers)
    return tokens.int(), logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
