"""Attention for all of a step's single tokens at once, on the CPU.

It reads the pages where they lie: the scores are a sampled product with the whole cache, and the result a weighted
bag of its rows. That is a few calls for a layer, where the plain form makes a dozen for each sequence.
"""

import warnings
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tidehorn.mixers.base import Batch, Span
from tidehorn.mixers.cache import rows_of

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class Gang(NamedTuple):
    """Singles of about the same length. Each is padded to the longest with its own last key."""

    tokens: Tensor
    masks: Tensor  # sparse [tokens * heads, the cache's rows]: at each key 0, or -inf if it is padding
    values: Tensor  # the row of each of those keys' value
    starts: Tensor  # of each query's run of those


@lru_cache(4)  # every layer of a step asks for the same
def _gangs(batch: Batch, shape: torch.Size, heads: int, window: int) -> list[Gang]:
    _, _, kv_heads, page_size, _ = shape
    alike, gangs = defaultdict(list), []
    for span in batch.spans:
        if span.length == 1:
            alike[(span.position // 256).bit_length()].append(span)
    for spans in alike.values():
        tokens, _, position, _, _, page_list, _ = torch.tensor(spans).T[..., None]
        count = min(int(position.max()) + 1, window or 2**31)
        keys = (position + 1 - count).clamp(min=0) + torch.arange(count)
        real = keys.minimum(position)
        cells = batch.pages[page_list + real // page_size] * page_size + real % page_size
        rows = rows_of(cells, 2 * kv_heads, page_size).mT.repeat_interleave(heads // kv_heads, 1)
        key_rows, value_rows = (half.flatten() for half in rows.chunk(2, 1))
        padding = torch.where(keys > position, -torch.inf, 0).repeat_interleave(heads, 0).flatten()
        starts = torch.arange(0, len(key_rows) + 1, count)
        size = len(starts) - 1, shape[:4].numel()
        masks = torch.sparse_csr_tensor(starts, key_rows, padding, size, check_invariants=False)  # keys are unsorted
        gangs.append(Gang(tokens[:, 0], masks, value_rows, starts[:-1]))
    return gangs


def attend_singles(batch: Batch, cache: Tensor, queries: Tensor, window: int, mixed: Tensor) -> list[Span]:
    """Fills the singles' rows of `mixed`, and returns the spans that are left."""
    _, heads, dim = queries.shape
    rows = cache.view(-1, dim)
    for tokens, masks, values, starts in _gangs(batch, cache.shape, heads, window):
        scores = torch.sparse.sampled_addmm(
            masks, queries.index_select(0, tokens).view(-1, dim), rows.T, alpha=dim**-0.5
        )
        weights = scores.values().view(len(starts), -1).softmax(1).view(-1)
        bags = torch.embedding_bag(rows, values, starts, per_sample_weights=weights)[0]
        mixed.index_copy_(0, tokens, bags.view(len(tokens), -1))
    return [span for span in batch.spans if span.length > 1]
