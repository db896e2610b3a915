"""The Llama decoder, of which Mistral, Qwen2 and SmolLM2 are configurations."""

from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from tidehorn.mixers.attention import SelfAttention
from tidehorn.mixers.lookup import Lookup
from tidehorn.models.family import Family
from tidehorn.models.layers import Layers
from tidehorn.models.rotary import Rotary
from tidehorn.models.sharding import Cut, Shard, Sharding
from tidehorn.operators import Activation, Add, Linear
from tidehorn.quantised import GROUP


class Names(NamedTuple):
    """Of the checkpoint's weights. Projections that are used side by side are stored apart or as one."""

    embeddings: str = "model.embed_tokens.weight"
    layers: str = "model.layers"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    norm: str = "model.norm"
    head: str = "lm_head.weight"


def _side_by_side(layer: str, names: tuple[str, ...], widths: list[int]) -> dict[str, int]:
    return {f"{layer}.{name}": width for name, width in zip(names, widths if len(names) > 1 else [sum(widths)])}


class Llama(Family):
    spare_weights = ("*.inv_freq", "lm_head.weight")
    names: ClassVar[Names] = Names()
    interleaved: ClassVar[bool] = False

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: float = 10000
    rope: Rotary | None = Field(None, validation_alias=AliasChoices("rope_parameters", "rope_scaling"))
    partial_rotary_factor: Literal[1] = 1

    @property
    def context_length(self) -> int:
        rope = self.rope or Rotary()
        stretched = rope.original_max_position_embeddings * rope.factor if rope.kind == "yarn" else 0
        return max(self.max_position_embeddings, int(stretched))

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def heads(self) -> tuple[int, int, int]:
        """How many there are of queries and of keys, and their width."""
        heads = self.num_attention_heads
        return heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads

    def window(self, layer: int) -> int:
        return 0

    def project(self, layers: Layers, x: Tensor, layer: str) -> Tensor:
        """The queries, keys and values, side by side."""
        heads, kv_heads, dim = self.heads
        widths = [heads * dim, kv_heads * dim, kv_heads * dim]
        return layers.linear(x, _side_by_side(layer, self.names.qkv, widths), self.qkv_bias)

    def rotary(self, dim: int) -> tuple[Rotary, int]:
        """The rotation, and how many pairs of a head's channels it turns."""
        return self.rope or Rotary(), dim // 2

    def decode(self, layers: Layers, tokens: Tensor, positions: Tensor) -> Tensor:
        names, width, (heads, kv_heads, dim) = self.names, self.hidden_size, self.heads
        (rope, pairs), length = self.rotary(dim), layers.max_length
        table = layers.define(
            "rotary", (length, 2, pairs), lambda: rope.table(self.rope_theta, pairs, length), torch.float32
        )
        x = Lookup()(tokens, layers.vocabulary(names.embeddings, self.vocab_size, width))
        for index in range(self.num_hidden_layers):
            layer = f"{names.layers}.{index}"
            normed = layers.norm(x, f"{layer}.input_layernorm", self.rms_norm_eps)
            attention = SelfAttention(layer, heads, kv_heads, self.interleaved, self.window(index))
            mixed = attention(self.project(layers, normed, layer), table)
            x = Add()(x, layers.linear(mixed, {f"{layer}.{names.output}": width}, self.attention_bias))
            normed = layers.norm(x, f"{layer}.post_attention_layernorm", self.rms_norm_eps)
            parts = _side_by_side(layer, names.gate_up, [self.intermediate_size] * 2)
            inner = Activation("swiglu")(layers.linear(normed, parts, self.mlp_bias))
            x = Add()(x, layers.linear(inner, {f"{layer}.{names.down}": width}, self.mlp_bias))
        return x

    def head(self, layers: Layers, x: Tensor) -> Tensor:
        name = self.names.embeddings if self.tie_word_embeddings else self.names.head
        table = layers.vocabulary(name, self.vocab_size, self.hidden_size)
        return Linear()(layers.norm(x, self.names.norm, self.rms_norm_eps), table, None)

    def shard(self, shard: Shard) -> Sharding:
        names, inner, (heads, kv_heads, dim) = self.names, self.intermediate_size, self.heads
        queries, keys = (heads * dim, shard.units("attention", heads, kv_heads)), (kv_heads * dim, kv_heads)
        mlp = inner, inner // GROUP if inner % GROUP == 0 and inner >= GROUP * shard.count else inner  # for INT4
        cuts = {names.output: Cut(1, [queries]), names.down: Cut(1, [mlp])}
        for parts, runs in (names.qkv, [queries, keys, keys]), (names.gate_up, [mlp, mlp]):
            cuts |= {name: Cut(0, [run] if len(parts) > 1 else runs) for name, run in zip(parts, runs)}
        own = {
            "head_dim": dim,
            "num_attention_heads": len(shard.of(*queries)) // dim,
            "num_key_value_heads": len(shard.of(*keys)) // dim,
            "intermediate_size": len(shard.of(*mlp)),
        }
        return Sharding(shard, own, cuts)


class Mistral(Llama):
    sliding_window: int | None = 4096

    def window(self, layer: int) -> int:
        return self.sliding_window or 0


class Qwen2(Mistral):
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def qkv_bias(self) -> bool:
        return True

    def window(self, layer: int) -> int:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return super().window(layer) if self.use_sliding_window and slides else 0
