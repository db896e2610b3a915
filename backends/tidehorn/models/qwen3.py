"""Qwen3's dense models: Qwen2 with no biases by default, and with a norm on each head of the queries and keys."""

import torch
from torch import Tensor

from tidehorn.models.layers import Layers
from tidehorn.models.llama import Qwen2
from tidehorn.operators import Norm


class Qwen3(Qwen2):
    head_dim: int | None = 128

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    def project(self, layers: Layers, x: Tensor, layer: str) -> Tensor:
        qkv, (heads, kv_heads, dim) = super().project(layers, x, layer), self.heads
        q, k = (layers.claim(f"{layer}.self_attn.{part}_norm.weight", dim) for part in "qk")

        def gains() -> Tensor:
            return torch.cat([q().repeat(heads), k().repeat(kv_heads), torch.ones(kv_heads * dim)])

        norm = Norm(True, self.rms_norm_eps, groups=heads + 2 * kv_heads, spared=kv_heads)
        return norm(qkv, layers.define(f"{layer}.self_attn.qk_norm.weight", (qkv.shape[1],), gains), None)
