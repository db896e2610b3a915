"""Attention: within a window, to a sequence's own paged keys and values, and to an encoder's output."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tidehorn.mixers.attention_cpu import attend_singles
from tidehorn.mixers.base import Batch, Mixer
from tidehorn.mixers.cache import Cache, Cached
from tidehorn.program import State


def attend(queries: Tensor, cached: Tensor, visible: Tensor | None = None) -> Tensor:
    """Queries [tokens, heads, dim] against [2, kv heads, length, dim], giving [tokens, heads * dim]."""
    keys, values = cached[:, None]
    mixed = scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


@lru_cache(4)  # every layer of a step asks for the same
def _turns(mixer: tuple[int, int, bool], positions: Tensor, rotary: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each column of qkv: its own factor at each token, its partner, and that one's factor."""
    heads, kv_heads, interleaved = mixer
    cos, sin = rotary[positions].unbind(1)
    pairs = torch.arange(2 * cos.shape[1], device=cos.device)
    first, second = pairs.view(-1, 2).T if interleaved else pairs.view(2, -1)
    own, other = cos.new_ones(len(cos), heads + 2 * kv_heads, dim), cos.new_zeros(len(cos), heads + 2 * kv_heads, dim)
    partner = torch.arange(own[0].numel(), device=cos.device).view(-1, dim)
    partner[:, first], partner[:, second] = partner[:, second], partner[:, first]
    own[:, :-kv_heads, first] = own[:, :-kv_heads, second] = cos[:, None]
    other[:, :-kv_heads, first], other[:, :-kv_heads, second] = -sin[:, None], sin[:, None]
    return own.flatten(1), partner.view(1, -1).expand(len(cos), -1), other.flatten(1)


@dataclass(frozen=True)
class WindowAttention(Mixer):
    """Every frame of a window sees every other: [windows, frames, 3 * width] to [windows, frames, width]."""

    heads: int

    def plain(self, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2).contiguous()

    def tuned(self, qkv: Tensor) -> Tensor:
        from tidehorn.mixers.window_attention_kernel import attend_window, suits

        if suits(qkv, self.heads):
            return attend_window(qkv, self.heads)
        fastest_first = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel(fastest_first, set_priority=True):
            return self.plain(qkv)


@dataclass(frozen=True)
class SelfAttention(Cached):
    """Causal attention over pages. Takes [tokens, (heads + 2 * kv_heads) * dim] and, maybe, a rotary table.

    The table is [positions, 2 (cos, sin), pairs]. The first 2 * pairs channels of each head turn: channel i with its
    neighbour if `interleaved`, else with channel i + pairs.
    """

    heads: int
    kv_heads: int
    interleaved: bool = False
    window: int = 0  # how many tokens a query sees, itself included; 0 for all
    sinks: int = 0  # the first tokens, which it sees beyond its window as if they came just before it

    def _split(self, qkv: Tensor) -> Tensor:
        return qkv.unflatten(1, (self.heads + 2 * self.kv_heads, -1))

    def like(self, qkv: Tensor, rotary: Tensor | None) -> Tensor:
        return qkv.new_empty(len(qkv), self.heads * self._split(qkv).shape[2])

    def state(self, page_size: int, qkv: Tensor, rotary: Tensor | None) -> State:
        return State(pool="pages", entry=self.entry(qkv, self.kv_heads, page_size, self._split(qkv).shape[2]))

    def _near_sinks(self, batch: Batch) -> Tensor:
        """The positions from which the queries see the sinks."""
        return batch.positions.clamp(max=self.window + self.sinks - 1)

    def _turn(self, positions: Tensor, qkv: Tensor, rotary: Tensor | None, dim: int) -> tuple[Tensor, ...]:
        """The queries, and the keys and values."""
        if rotary is not None:
            own, partner, other = _turns((self.heads, self.kv_heads, self.interleaved), positions, rotary, dim)
            qkv = (qkv * own).addcmul_(qkv.gather(1, partner), other).to(qkv.dtype)
        return qkv.view(len(qkv), -1, dim).split_with_sizes([self.heads, 2 * self.kv_heads], 1)

    def plain(self, batch: Batch, cache: Tensor, qkv: Tensor, rotary: Tensor | None, **scales: Tensor) -> Tensor:
        kept, (page_size, dim) = Cache(cache, **scales), cache.shape[3:]
        queries, kv = self._turn(batch.positions, qkv, rotary, dim)
        kept.write(batch.cells, kv)
        mixed, spans = qkv.new_empty(len(qkv), self.heads * dim), batch.spans
        if cache.is_cpu and cache.dtype == torch.float32 and not self.sinks:
            spans = attend_singles(batch, cache, queries, self.window, mixed)
        if self.sinks:  # a query gets a second half, which is turned for the sinks and meets only their keys
            near = self._turn(self._near_sinks(batch), qkv, rotary, dim)[0]
            queries = torch.cat([queries, near], 2) * 2**0.5
        for span in spans:
            end, start = span.position + span.length, max(0, span.position + 1 - self.window) if self.window else 0
            keys = torch.cat([torch.arange(min(self.sinks, start)), torch.arange(start, end)]).to(qkv.device)
            cached = kept.read(batch.pages[span.pages + keys // page_size] * page_size + keys % page_size, qkv.dtype)
            distance, sink = batch.positions[span.tokens, None] - keys, keys < self.sinks
            if self.sinks:
                k, v = cached
                cached = torch.stack([torch.cat([k * ~sink[:, None], k * sink[:, None]], 2), torch.cat([v, v], 2)])
            visible = (distance >= 0) & ((distance < (self.window or end)) | sink)
            mixed[span.tokens] = (
                attend(queries[span.tokens], cached, visible).unflatten(1, (self.heads, -1))[..., :dim].flatten(1)
            )
        return mixed

    def tuned(self, batch: Batch, cache: Tensor, qkv: Tensor, rotary: Tensor | None, **scales: Tensor) -> Tensor:
        from tidehorn.mixers import attention_kernel, cache_kernel

        kept = Cache(cache, **scales)
        queries = cache_kernel.store(self._split(qkv), kept, batch.cells, batch.positions, rotary, self.interleaved)
        near = None
        if self.sinks:  # turned again, with the keys and values sent to the page for padding
            capped, nowhere = self._near_sinks(batch), torch.zeros_like(batch.cells)
            near = cache_kernel.store(self._split(qkv), kept, nowhere, capped, rotary, self.interleaved)
        return attention_kernel.attend(batch, kept, queries, True, self.window, self.sinks, near)


@dataclass(frozen=True)
class KeepSource(Cached):
    """Keeps one layer's keys and values [windows, frames, 2 * width] for `CrossAttention`, and passes `sources` on."""

    heads: int

    def like(self, kv: Tensor, sources: Tensor) -> Tensor:
        return torch.empty_like(sources)

    def state(self, page_size: int, kv: Tensor, sources: Tensor) -> State:
        _, frames, width = kv.shape
        return State(pool="sources", entry=self.entry(kv, self.heads, frames, width // 2 // self.heads))

    def _cells(self, kv: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        frames = kv.shape[1]
        cells = torch.arange(frames, dtype=sources.dtype, device=kv.device).add(sources[:, None], alpha=frames)
        return cells.flatten(), kv.flatten(0, 1).unflatten(1, (2 * self.heads, -1))

    def plain(self, batch: None, cache: Tensor, kv: Tensor, sources: Tensor, **scales: Tensor) -> Tensor:
        Cache(cache, **scales).write(*self._cells(kv, sources))
        return sources

    def tuned(self, batch: None, cache: Tensor, kv: Tensor, sources: Tensor, **scales: Tensor) -> Tensor:
        from tidehorn.mixers.cache_kernel import store

        cells, heads = self._cells(kv, sources)
        store(heads, Cache(cache, **scales), cells)
        return sources


@dataclass(frozen=True)
class CrossAttention(Cached):
    heads: int
    frames: int

    def like(self, queries: Tensor) -> Tensor:
        return torch.empty_like(queries)

    def state(self, page_size: int, queries: Tensor) -> State:
        return State(pool="sources", entry=self.entry(queries, self.heads, self.frames, queries.shape[1] // self.heads))

    def plain(self, batch: Batch, cache: Tensor, queries: Tensor, **scales: Tensor) -> Tensor:
        mixed, heads = self.like(queries), queries.unflatten(1, (self.heads, -1))
        for span in batch.spans:
            cached = Cache(cache, **scales).read(span.source, queries.dtype)
            mixed[span.tokens] = attend(heads[span.tokens], cached)
        return mixed

    def tuned(self, batch: Batch, cache: Tensor, queries: Tensor, **scales: Tensor) -> Tensor:
        from tidehorn.mixers import attention_kernel

        heads = queries.unflatten(1, (self.heads, -1))
        return attention_kernel.attend(batch, Cache(cache, **scales), heads, causal=False)
