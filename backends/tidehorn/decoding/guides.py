"""Keeps output within a JSON schema, a regular expression or a grammar, with llguidance."""

import json
import os
from collections.abc import Sequence as Listing
from functools import cache, lru_cache
from typing import Any

import llguidance
import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from tidehorn.decoding.rules import BANNED
from tidehorn.decoding.scheduler import Row
from tidehorn.decoding.sequence import GuideType
from tidehorn.errors import RequestError

FREE = '%llguidance {"no_forcing": true}\n'  # it also keeps llguidance's threads out of Python
MOST_THREADS = 4  # by default it would take every core, from the loop and the other models


@cache
def _threads() -> llguidance.LLExecutor:
    return llguidance.LLExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))))


def _lark(kind: GuideType, source: str) -> str:
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(source, '')}/"
    if kind == "ebnf_grammar":
        return llguidance.grammar_from("ebnf", source)
    # Spacing is fixed, since a small model may write nothing but spaces.
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = LLMatcher.grammar_from_json_schema('{"type": "object"}' if kind == "json" else source, spacing)
    return f"start: %json {json.dumps(json.loads(grammar)['grammars'][0]['json_schema'])}"


class Guide:
    """A grammar, and how much of an output it has read."""

    def __init__(self, matcher: LLMatcher, read: int = 0) -> None:
        self.matcher, self.read = matcher, read

    def copy(self) -> "Guide":
        return Guide(self.matcher.deep_copy(), self.read)

    def advance(self, tokens: list[int], start: int, end: int) -> "Guide":
        """Reads the output as far as tokens[start:end]."""
        if unread := tokens[start + self.read : end]:
            self.matcher.consume_tokens(unread)
            self.read += len(unread)
        return self


class Guides:
    """Makes guides for one vocabulary. To llguidance this is the tokenizer."""

    def __init__(self, spellings: list[bytes], end_tokens: list[int]) -> None:
        self.eos_token_id, self.bos_token_id = end_tokens[0], None
        self.special_token_ids = [index for index, spelling in enumerate(spellings) if not spelling]
        self.tokens = [spelling or b"<%d>" % index for index, spelling in enumerate(spellings)]
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=end_tokens)
        self._compiled = lru_cache(32)(self._compile)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance would ask for the tokens of text that a grammar forces. With `FREE`, the model picks them."""
        return []

    def make(self, kind: GuideType, source: str) -> Guide:
        return self._compiled(kind, source).copy()

    def _compile(self, kind: GuideType, source: str) -> Guide:
        try:
            grammar = FREE + _lark(kind, source)
        except ValueError as error:
            raise RequestError(f"guided_decoding_guide is not a valid {kind}: {error!s:.300}") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise RequestError(f"guided_decoding_guide is not a valid {kind}: {matcher.get_error():.300}")
        return Guide(matcher)


def mark_allowed(rows: Listing[Row], allowed: NDArray[np.int32]) -> None:
    """Fills [rows, words] with a bit for each token. A guide that has failed allows none, which fails its sequence."""
    matchers = []
    for index, (sequence, position, length) in enumerate(rows):
        guide, tokens, start = sequence.guide, sequence.tokens, sequence.prompt_length
        if not guide or sequence.finish_reason:
            allowed[index] = -1
            continue
        if sequence.drafted:
            guide = guide.advance(tokens, start, len(tokens) - sequence.drafted).copy()
        matchers.append((guide.advance(tokens, start, position + length).matcher, index))
    if matchers:
        fill_next_token_bitmask_par(_threads(), matchers, allowed)
        allowed[[index for matcher, index in matchers if matcher.is_error()]] = 0


def ban_others(logits: Tensor, allowed: Tensor) -> None:
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    logits.masked_fill_((allowed.view(torch.uint8)[..., None] & bits == 0).flatten(1)[:, : logits.shape[1]], BANNED)
