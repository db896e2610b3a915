"""Attention: within a window, to a sequence's own paged keys and values, and to an encoder's output."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tidehorn.mixers.base import Batch, Mixer
from tidehorn.mixers.cache import Cache, Cached
from tidehorn.program import State


def attend(queries: Tensor, cached: Tensor, visible: Tensor | None = None) -> Tensor:
    """Queries [tokens, heads, dim] against [2, kv heads, length, dim], giving [tokens, heads * dim]."""
    keys, values = cached[:, None]
    mixed = scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class WindowAttention(Mixer):
    """Every frame of a window sees every other: [windows, frames, 3 * width] to [windows, frames, width]."""

    heads: int

    def plain(self, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2).contiguous()

    def tuned(self, qkv: Tensor) -> Tensor:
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

    def _split(self, qkv: Tensor) -> Tensor:
        return qkv.unflatten(1, (self.heads + 2 * self.kv_heads, -1))

    def like(self, qkv: Tensor, rotary: Tensor | None) -> Tensor:
        return qkv.new_empty(len(qkv), self.heads * self._split(qkv).shape[2])

    def state(self, page_size: int, qkv: Tensor, rotary: Tensor | None) -> State:
        return State(pool="pages", entry=self.entry(qkv, self.kv_heads, page_size, self._split(qkv).shape[2]))

    def _turn(self, heads: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].unbind(2)
        pairs = cos.shape[-1]
        first = slice(0, 2 * pairs, 2) if self.interleaved else slice(pairs)
        second = slice(1, 2 * pairs, 2) if self.interleaved else slice(pairs, 2 * pairs)
        turned = heads.clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned

    def plain(self, batch: Batch, cache: Tensor, qkv: Tensor, rotary: Tensor | None, **scales: Tensor) -> Tensor:
        kept, page_size = Cache(cache, **scales), cache.shape[3]
        qk, values = self._split(qkv).split([self.heads + self.kv_heads, self.kv_heads], 1)
        if rotary is not None:
            qk = self._turn(qk, rotary[batch.positions])
        queries, keys = qk.split([self.heads, self.kv_heads], 1)
        kept.write(batch.cells // page_size, batch.cells % page_size, torch.stack([keys, values], 1))
        mixed = self.like(qkv, rotary)
        for span in batch.spans:
            tokens, end = span.tokens, span.position + span.length
            pages = batch.pages[span.pages : span.pages - (-end // page_size)]
            cached = kept.read(pages, qkv.dtype)[:, :, :end]
            visible = None
            if span.length > 1 or self.window:
                distance = batch.positions[tokens, None] - torch.arange(end, device=qkv.device)
                visible = (distance >= 0) & (distance < (self.window or end))
            mixed[tokens] = attend(queries[tokens], cached, visible)
        return mixed

    def tuned(self, batch: Batch, cache: Tensor, qkv: Tensor, rotary: Tensor | None, **scales: Tensor) -> Tensor:
        from tidehorn.mixers import attention_kernel, cache_kernel

        kept = Cache(cache, **scales)
        queries = cache_kernel.store(self._split(qkv), kept, batch.cells, batch.positions, rotary, self.interleaved)
        return attention_kernel.attend(batch, kept, queries, causal=True, window=self.window)


@dataclass(frozen=True)
class KeepSource(Cached):
    """Keeps one layer's keys and values [windows, frames, 2 * width] for `CrossAttention`, and passes `sources` on."""

    heads: int

    def like(self, kv: Tensor, sources: Tensor) -> Tensor:
        return torch.empty_like(sources)

    def state(self, page_size: int, kv: Tensor, sources: Tensor) -> State:
        _, frames, width = kv.shape
        return State(pool="sources", entry=self.entry(kv, self.heads, frames, width // 2 // self.heads))

    def plain(self, batch: None, cache: Tensor, kv: Tensor, sources: Tensor, **scales: Tensor) -> Tensor:
        frames = torch.arange(kv.shape[1], device=kv.device)
        Cache(cache, **scales).write(sources[:, None], frames, kv.unflatten(2, (2, self.heads, -1)))
        return sources

    def tuned(self, batch: None, cache: Tensor, kv: Tensor, sources: Tensor, **scales: Tensor) -> Tensor:
        from tidehorn.mixers.cache_kernel import store

        frames = kv.shape[1]
        cells = torch.arange(frames, dtype=sources.dtype, device=kv.device).add(sources[:, None], alpha=frames)
        store(kv.flatten(0, 1).unflatten(1, (2 * self.heads, -1)), Cache(cache, **scales), cells.flatten())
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
            mixed[span.tokens] = attend(heads[span.tokens], Cache(cache, **scales).read(span.source, queries.dtype))
        return mixed

    def tuned(self, batch: Batch, cache: Tensor, queries: Tensor, **scales: Tensor) -> Tensor:
        from tidehorn.mixers import attention_kernel

        heads = queries.unflatten(1, (self.heads, -1))
        return attention_kernel.attend(batch, Cache(cache, **scales), heads, causal=False)
