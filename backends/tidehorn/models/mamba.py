"""Mamba and Mamba2, from transformers' layout and from the original one."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor
from torch.nn.functional import pad

from tidehorn.mixers.convolution import CausalConv
from tidehorn.mixers.lookup import Lookup
from tidehorn.mixers.scan import ChunkedScan, SelectiveScan
from tidehorn.models.family import Family
from tidehorn.models.layers import Layers
from tidehorn.models.sharding import Cut, Shard, Sharding
from tidehorn.operators import Add, Linear

# The original configs' keys, and those in their `ssm_cfg`, with transformers' names for them.
RENAMED = {
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "tie_embeddings": "tie_word_embeddings",
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "dt_rank": "time_step_rank",
    "dt_limit": "time_step_limit",
    "headdim": "head_dim",
    "ngroups": "n_groups",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
}


class Mamba(Family):
    spare_weights = ("lm_head.weight",)
    unbuilt: ClassVar[tuple[str, ...]] = ("d_intermediate", "attn_layer_idx", "d_ssm", "D_has_hdim", "norm_before_gate")

    hidden_size: int
    num_hidden_layers: int
    state_size: int = 16
    expand: int = 2
    conv_kernel: int = Field(4, ge=2, le=17)
    time_step_rank: int | Literal["auto"] = "auto"
    use_bias: bool = False
    use_conv_bias: bool = True
    hidden_act: Literal["silu"] = "silu"
    rms_norm: bool = True
    layer_norm_epsilon: float = 1e-5
    residual_in_fp32: bool = True
    tie_word_embeddings: bool = True
    shard_width: int = 0  # not in the config: one shard's part of the inner width

    @model_validator(mode="before")
    @classmethod
    def _from_original(cls, config: dict[str, Any]) -> dict[str, Any]:
        if "model_type" in config:
            return config
        given = {"tie_embeddings": True, "ngroups": 1} | config | config.get("ssm_cfg", {})
        if used := [key for key in cls.unbuilt if given.get(key)]:
            raise ValueError(f"{used[0]}: must be unset (got {given[used[0]]})")
        given["vocab_size"] += -given["vocab_size"] % given.get("pad_vocab_size_multiple", 8)
        return {RENAMED.get(key, key): value for key, value in given.items()}

    @property
    def context_length(self) -> None:
        return None

    @property
    def inner(self) -> int:
        return self.shard_width or self.expand * self.hidden_size

    def decode(self, layers: Layers, tokens: Tensor, positions: Tensor) -> Tensor:
        x = Lookup(self.residual_in_fp32)(tokens, self._embeddings(layers))
        for index in range(self.num_hidden_layers):
            layer = f"backbone.layers.{index}"
            normed = layers.norm(x, f"{layer}.norm", self.layer_norm_epsilon, self.rms_norm)
            mixed = self.mix(layers, normed, f"{layer}.mixer")
            x = Add()(x, layers.linear(mixed, {f"{layer}.mixer.out_proj": self.hidden_size}, self.use_bias))
        return x

    def head(self, layers: Layers, x: Tensor) -> Tensor:
        tied = self.tie_word_embeddings
        table = self._embeddings(layers) if tied else layers.vocabulary("lm_head.weight", self.vocab_size, x.shape[1])
        return Linear()(layers.norm(x, "backbone.norm_f", self.layer_norm_epsilon, self.rms_norm), table, None)

    def mix(self, layers: Layers, normed: Tensor, name: str) -> Tensor:
        inner, size = self.inner, self.state_size
        rank = -(-self.hidden_size // 16) if self.time_step_rank == "auto" else self.time_step_rank
        projected = layers.linear(normed, {f"{name}.in_proj": 2 * inner}, self.use_bias)
        x = self._convolve(layers, projected, name, 0, inner)
        selection = layers.linear(x, {f"{name}.x_proj": rank + 2 * size})
        # Zero columns for B and C let the product take `selection` whole.
        read = layers.claim(f"{name}.dt_proj.weight", inner, rank)
        widen = layers.define(f"{name}.dt_proj.weight", (inner, rank + 2 * size), lambda: pad(read(), (0, 2 * size)))
        constants = self._constants(layers, name, "dt_proj.bias", inner, size)
        return SelectiveScan(name)(x, *constants, Linear()(selection, widen, None), selection, projected)

    def _embeddings(self, layers: Layers) -> Tensor:
        original = "backbone.embedding.weight"
        name = original if original in layers.tensors.shapes else "backbone.embeddings.weight"
        return layers.vocabulary(name, self.vocab_size, self.hidden_size)

    def _convolve(self, layers: Layers, projected: Tensor, mixer: str, offset: int, channels: int) -> Tensor:
        name = f"{mixer}.conv1d"
        read = layers.claim(f"{name}.weight", channels, 1, self.conv_kernel)
        taps = layers.define(f"{name}.weight", (self.conv_kernel, channels), lambda: read()[:, 0].T)
        bias = layers.take(f"{name}.bias", channels) if self.use_conv_bias else None
        return CausalConv(name, offset)(projected, taps, bias)

    def _constants(self, layers: Layers, name: str, dt_bias: str, *shape: int) -> list[Tensor]:
        """A, D and the step's bias."""
        read = layers.claim(f"{name}.A_log", *shape)
        a = layers.define(f"{name}.A", shape[::-1], lambda: -read().float().exp().t(), torch.float32)
        return [a, *(layers.take(f"{name}.{part}", shape[0], float32=True) for part in ("D", dt_bias))]


class Mamba2(Mamba):
    state_size: int = 128
    head_dim: int = 64
    n_groups: int = 8
    time_step_limit: tuple[float, float] = (0, float("inf"))
    rmsnorm: Literal[True] = True
    tie_word_embeddings: bool = False

    @field_validator("time_step_limit", mode="before")
    @classmethod
    def _unwrap(cls, limits: list[Any]) -> list[Any]:
        """transformers writes infinity as {"__float__": "Infinity"}."""
        return [limit["__float__"] if isinstance(limit, dict) else limit for limit in limits]

    def mix(self, layers: Layers, normed: Tensor, name: str) -> Tensor:
        inner, heads = self.inner, self.inner // self.head_dim
        channels = inner + 2 * self.n_groups * self.state_size
        projected = layers.linear(normed, {f"{name}.in_proj": inner + channels + heads}, self.use_bias)
        convolved = self._convolve(layers, projected, name, inner, channels)
        least, most = self.time_step_limit
        most = min(most, 1e30)  # JSON has no infinity
        scan = ChunkedScan(name, self.head_dim, self.state_size, self.n_groups, least, most, deferred=16)
        gated = scan(convolved, *self._constants(layers, name, "dt_bias", heads), projected)
        return layers.norm(gated, f"{name}.norm", self.layer_norm_epsilon, groups=self.n_groups)

    def shard(self, shard: Shard) -> Sharding:
        heads, groups = self.inner // self.head_dim, self.n_groups
        units = shard.units("scan", heads, groups)
        x, b, each_head = (self.inner, units), (groups * self.state_size, groups), (heads, units)
        runs = {"in_proj": [x, x, b, b, each_head], "conv1d": [x, b, b], "norm": [x]}
        runs |= {name: [each_head] for name in ("A_log", "D", "dt_bias")}
        cuts = {f"mixer.{name}": Cut(0, own) for name, own in runs.items()} | {"mixer.out_proj": Cut(1, [x])}
        own = {"shard_width": len(shard.of(*x)), "n_groups": len(shard.of(groups, groups))}
        return Sharding(shard, own, cuts, groups if groups < shard.count else 0)
