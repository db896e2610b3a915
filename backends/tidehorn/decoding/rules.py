"""Logit rules. Each is its own CUDA graph, which a step replays only if one of its sequences uses the rule."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tidehorn.decoding.sequence import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_BIASES, MAX_END_TOKENS, Sampling

BANNED = float("-inf")


class Rows(NamedTuple):
    """The sequences that a step chooses tokens for."""

    seats: Tensor  # [rows]
    lengths: Tensor  # [rows]
    prompt_lengths: Tensor  # [rows]
    history: Tensor  # [all seats, positions]

    @property
    def chosen(self) -> Tensor:
        """How many tokens each has been given so far."""
        return self.lengths - self.prompt_lengths

    def last(self, count: int) -> Tensor:
        """[rows, count]: each one's latest tokens, newest first, and -1 where it has no more."""
        places = self.lengths[:, None] - torch.arange(1, count + 1, device=self.lengths.device)
        return self.history[self.seats[:, None], places.clamp(min=0)].masked_fill(places < 0, -1)


class Rule(Protocol):
    width: int  # numbers that it keeps for each seat

    def settings(self, sampling: Sampling) -> Sequence[float]:
        """Up to `width` numbers, or none if the sequence does not use the rule. The rest are zeros."""

    def apply(self, logits: Tensor, rows: Rows, settings: Tensor) -> None:
        """Changes logits [rows, vocabulary] in place, but not those of a row whose settings are all zeros."""


class Masks:
    """Bans sets of tokens that are fixed when the model loads."""

    width = 2

    def __init__(self, banned: Tensor) -> None:
        """`banned` is boolean, [masks, vocabulary]."""
        self.banned = torch.cat([torch.zeros_like(banned[:1]), banned])

    def settings(self, sampling: Sampling) -> Sequence[float]:
        return [mask + 1 for mask in sampling.masks or ()]

    def apply(self, logits: Tensor, rows: Rows, settings: Tensor) -> None:
        logits.masked_fill_(self.banned[torch.where(rows.chosen == 0, settings[:, 0], settings[:, 1]).long()], BANNED)


class MinTokens:
    width = 1 + MAX_END_TOKENS

    def settings(self, sampling: Sampling) -> Sequence[float]:
        if not (sampling.min_tokens and sampling.end_tokens):
            return []
        return [sampling.min_tokens, *(sampling.end_tokens * MAX_END_TOKENS)[:MAX_END_TOKENS]]

    def apply(self, logits: Tensor, rows: Rows, settings: Tensor) -> None:
        ends = settings[:, 1:].long()
        logits.scatter_(1, ends, logits.gather(1, ends).masked_fill((rows.chosen < settings[:, 0])[:, None], BANNED))


class Penalties:
    """Repetition counts the prompt too, as in transformers. The others count the output alone, as OpenAI's do."""

    width = 3

    def settings(self, sampling: Sampling) -> Sequence[float]:
        repetition, presence, frequency = sampling.penalties
        return [] if sampling.penalties == (1, 0, 0) else [repetition - 1, presence, frequency]

    def apply(self, logits: Tensor, rows: Rows, settings: Tensor) -> None:
        places = torch.arange(rows.history.shape[1], device=logits.device)
        history = rows.history[rows.seats]
        live = (places < rows.lengths[:, None]) & (history >= 0)
        # The unused places add nothing. They are spread out, since additions to one token would queue.
        tokens = torch.where(live, history, places % logits.shape[1])
        seen, counts = (
            torch.zeros_like(logits).scatter_add_(1, tokens, counted.float())
            for counted in (live, live & (places >= rows.prompt_lengths[:, None]))
        )
        extra, presence, frequency = settings.float().T[..., None]
        scale = 1 + extra * (seen > 0)
        logits.copy_(
            torch.where(logits > 0, logits / scale, logits * scale) - presence * (counts > 0) - frequency * counts
        )


class Bias:
    width = 2 * MAX_BIASES

    def settings(self, sampling: Sampling) -> Sequence[float]:
        return [number for pair in sampling.bias for number in pair]

    def apply(self, logits: Tensor, rows: Rows, settings: Tensor) -> None:
        logits.scatter_add_(1, settings[:, ::2].long(), settings[:, 1::2].float())


class BadWords:
    """Bans the token that would complete a word. A word is kept backwards, as ids plus one."""

    width = MAX_BAD_WORDS * MAX_BAD_WORD_TOKENS

    def settings(self, sampling: Sampling) -> Sequence[float]:
        padding = (-1,) * MAX_BAD_WORD_TOKENS
        return [token + 1 for word in sampling.bad_words for token in (word[::-1] + padding)[:MAX_BAD_WORD_TOKENS]]

    def apply(self, logits: Tensor, rows: Rows, settings: Tensor) -> None:
        words = settings.long().unflatten(1, (MAX_BAD_WORDS, -1)) - 1
        ends, before = words[..., 0], words[..., 1:]
        begun = ((before == rows.last(MAX_BAD_WORD_TOKENS - 1)[:, None]) | (before < 0)).all(2) & (ends >= 0)
        logits.scatter_add_(1, ends.clamp(min=0), torch.where(begun, BANNED, 0.0))
