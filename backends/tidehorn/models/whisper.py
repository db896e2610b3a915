"""Whisper, in every size."""

from typing import Literal

import torch
from torch import Tensor

from tidehorn.mixers.attention import CrossAttention, KeepSource, SelfAttention, WindowAttention
from tidehorn.mixers.log_mel import FFT, LogMel
from tidehorn.models.family import TOKENS, Family, Passes
from tidehorn.models.layers import Layers
from tidehorn.operators import Activation, Add, Embed, Linear, Neighbours
from tidehorn.program import Spec
from tidehorn.speech import SAMPLE_RATE, WINDOW_SAMPLES


class Whisper(Family):
    spare_weights = ("proj_out.weight",)

    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    num_mel_bins: int
    max_target_positions: int = 448
    max_source_positions: Literal[1500] = 1500
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: bool = True

    @property
    def context_length(self) -> int:
        return self.max_target_positions

    def passes(self) -> Passes:
        return {"encode": (self.encode, [Spec.of(torch.int16, (WINDOW_SAMPLES,)), TOKENS]), **super().passes()}

    def encode(self, layers: Layers, samples: Tensor, sources: Tensor) -> Tensor:
        """Samples [windows, samples] to every decoder layer's cross-attention keys and values, kept at `sources`."""
        filters = layers.define("mel_filters", (FFT // 2 + 1, self.num_mel_bins), self._mel_filters, torch.float32)
        x = LogMel(str(layers.dtype).removeprefix("torch."))(samples, filters)
        x = self._convolve(layers, x, "model.encoder.conv1", stride=1)
        x = self._convolve(layers, x, "model.encoder.conv2", stride=2)
        x = Add()(x, layers.take("model.encoder.embed_positions.weight", self.max_source_positions, self.d_model))
        for index in range(self.encoder_layers):
            layer = f"model.encoder.layers.{index}"
            qkv = self._project(layers, self._norm(layers, x, f"{layer}.self_attn_"), f"{layer}.self_attn", "qkv")
            x = self._add_output(layers, x, WindowAttention(self.encoder_attention_heads)(qkv), f"{layer}.self_attn")
            x = self._add_mlp(layers, x, layer, self.encoder_ffn_dim)
        x = self._norm(layers, x, "model.encoder.")
        for index in range(self.decoder_layers):
            name = f"model.decoder.layers.{index}.encoder_attn"
            sources = KeepSource(name, self.decoder_attention_heads)(self._project(layers, x, name, "kv"), sources)
        return sources

    def decode(self, layers: Layers, tokens: Tensor, positions: Tensor) -> Tensor:
        heads = self.decoder_attention_heads
        places = layers.take("model.decoder.embed_positions.weight", self.max_target_positions, self.d_model)
        x = Add()(Embed()(tokens, self._embeddings(layers)), Embed()(positions, places))
        for index in range(self.decoder_layers):
            layer = f"model.decoder.layers.{index}"
            own, cross = f"{layer}.self_attn", f"{layer}.encoder_attn"
            qkv = self._project(layers, self._norm(layers, x, f"{own}_"), own, "qkv")
            x = self._add_output(layers, x, SelfAttention(own, heads, heads)(qkv, None), own)
            queries = self._project(layers, self._norm(layers, x, f"{cross}_"), cross, "q")
            x = self._add_output(layers, x, CrossAttention(cross, heads, self.max_source_positions)(queries), cross)
            x = self._add_mlp(layers, x, layer, self.decoder_ffn_dim)
        return x

    def head(self, layers: Layers, x: Tensor) -> Tensor:
        tied = self.tie_word_embeddings
        table = (
            self._embeddings(layers) if tied else layers.vocabulary("proj_out.weight", self.vocab_size, self.d_model)
        )
        return Linear()(self._norm(layers, x, "model.decoder."), table, None)

    def _mel_filters(self) -> Tensor:
        from transformers.audio_utils import mel_filter_bank

        bank = mel_filter_bank(FFT // 2 + 1, self.num_mel_bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        return torch.from_numpy(bank)

    def _embeddings(self, layers: Layers) -> Tensor:
        return layers.vocabulary("model.decoder.embed_tokens.weight", self.vocab_size, self.d_model)

    def _convolve(self, layers: Layers, x: Tensor, name: str, stride: int) -> Tensor:
        width = x.shape[-1]
        read = layers.claim(f"{name}.weight", self.d_model, width, 3)
        weight = layers.define(f"{name}.weight", (self.d_model, 3 * width), lambda: read().mT.flatten(1))
        return Activation("gelu")(Linear()(Neighbours(stride)(x), weight, layers.take(f"{name}.bias", self.d_model)))

    def _norm(self, layers: Layers, x: Tensor, prefix: str) -> Tensor:
        return layers.norm(x, f"{prefix}layer_norm", eps=1e-5, rms=False)

    def _project(self, layers: Layers, x: Tensor, name: str, parts: str) -> Tensor:
        widths = {f"{name}.{part}_proj": self.d_model for part in parts}
        return layers.linear(x, widths, bias=True, unbiased=f"{name}.k_proj")

    def _add_output(self, layers: Layers, x: Tensor, mixed: Tensor, name: str) -> Tensor:
        return Add()(x, layers.linear(mixed, {f"{name}.out_proj": self.d_model}, bias=True))

    def _add_mlp(self, layers: Layers, x: Tensor, layer: str, width: int) -> Tensor:
        inner = layers.linear(self._norm(layers, x, f"{layer}.final_"), {f"{layer}.fc1": width}, bias=True)
        return Add()(x, layers.linear(Activation("gelu")(inner), {f"{layer}.fc2": self.d_model}, bias=True))
