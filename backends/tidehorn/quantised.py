"""`Linear` with its weights in fewer bits, and the scaling that the 8-bit caches use too.

Each format says how a weight is encoded, what the product then is, and how ONNX spells it. Its inputs are x, the
weight's codes, the bias and the weight's scales.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from tidehorn.operators import Linear, add_bias

FP8 = torch.float8_e4m3fn
CODES = {"int8": torch.int8, "fp8": FP8}
TOPS = {torch.int8: 127, FP8: 448}
GROUP = 64  # columns that share an INT4 scale, or that are rotated together
TINY = 1e-20  # keeps the scale of a row of zeros from being zero
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6) / 8


def scale_of(rows: Tensor, top: int) -> Tensor:
    return rows.abs().amax(-1, keepdim=True).float().clamp(min=TINY) / top


def encode_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes [..., width], and FP32 scales [...] that put each row's largest value at the top of their range."""
    scales = scale_of(rows, TOPS[dtype])
    scaled = rows / scales
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales[..., 0]


def _node(name: str, *inputs: Tensor, like: Tensor, shape: Any = None, **attributes: Any) -> Tensor:
    version = 1 if "::" in name else 21
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=like.dtype, shape=shape or like.shape, version=version
    )


@dataclass(frozen=True)
class Int8Linear(Linear):
    """INT8 weights with a scale for each output."""

    def encode(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Codes and scales, for a model of this dtype."""
        return encode_rows(weight, torch.int8)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The FP32 weight that the product uses."""
        return codes.float() * scales[:, None]

    def plain(self, x: Tensor, codes: Tensor, bias: Tensor | None, *scales: Tensor) -> Tensor:
        return super().plain(x, self.decode(codes, *scales), bias)

    def exported(self, x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        # With the scales after the product, TensorRT-RTX 1.6 makes plans for Whisper that do not load.
        weight = _node("DequantizeLinear", codes, scales.to(x.dtype), like=x, shape=codes.shape, axis=0)
        return Linear().plain(x, weight, bias)

    def tuned(self, x: Tensor, codes: Tensor, bias: Tensor | None, *scales: Tensor) -> Tensor:
        from tidehorn.executors.product_kernels import packed_product

        return packed_product(x, codes, bias, *scales)


@dataclass(frozen=True)
class PlanInt8Linear(Int8Linear):
    """The same codes with a column for each output, which speed up a plan's batches. The fused kernels need rows."""

    def encode(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        codes, scales = super().encode(weight, dtype)
        return codes.T.contiguous(), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return super().decode(codes.T, scales)

    def exported(self, x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        weight = _node("DequantizeLinear", codes, scales.to(x.dtype), like=x, shape=codes.shape, axis=1)
        return add_bias(x.float() @ weight.float(), x, bias)

    tuned = Int8Linear.plain


@dataclass(frozen=True)
class Int4Linear(Int8Linear):
    """Signed INT4 weights, two to a byte with the first in its low half, and a scale for each `GROUP` of a row."""

    def encode(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        groups = weight.float().unflatten(1, (-1, GROUP))
        scales = torch.maximum(groups.amax(2) / 7, groups.amin(2) / -8).clamp(min=1e-7).to(dtype)
        nibbles = (groups / scales[..., None]).round().clamp(-8, 7).to(torch.int8).view(torch.uint8).flatten(1)
        return nibbles[:, ::2] & 15 | nibbles[:, 1::2] << 4, scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        levels = torch.stack([codes << 4, codes], 2).view(torch.int8) >> 4
        return (levels.view(len(codes), -1, GROUP) * scales.float()[..., None]).flatten(1)

    def exported(self, x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        """PyTorch has no INT4, so `declare_int4` corrects the graph afterwards."""
        shape = len(codes), x.shape[-1]
        weight = _node("DequantizeLinear", codes, scales, like=x, shape=shape, axis=1, block_size=GROUP)
        return Linear().plain(x, weight, bias)


def declare_int4(graph: Any) -> None:
    for node in graph:
        if node.op_type == "DequantizeLinear" and "block_size" in node.attributes:
            node.inputs[0].dtype, node.inputs[0].shape = (
                type(node.inputs[0].dtype)(TensorProto.INT4),
                node.outputs[0].shape,
            )


@dataclass(frozen=True)
class Fp8Linear(Int8Linear):
    """FP8 weights with a scale for each output, and FP8 inputs with a scale for each token."""

    def encode(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A floating-point grid can slide at no cost in range, so each row takes the place where it fits best."""
        tight = scale_of(weight := weight.float(), TOPS[FP8])
        places = [tight * 2 ** (step / 12) for step in range(12)]
        errors = [((weight / each).to(FP8).float() * each - weight).norm(dim=1, keepdim=True) for each in places]
        scales = torch.cat(places, 1).gather(1, torch.cat(errors, 1).argmin(1, keepdim=True))
        return (weight / scales).to(FP8), scales[:, 0]

    def plain(self, x: Tensor, codes: Tensor, bias: Tensor | None, *scales: Tensor) -> Tensor:
        inputs, sizes = encode_rows(x, FP8)
        return add_bias(inputs.float() @ self.decode(codes, *scales).T * sizes[..., None], x, bias)

    def exported(self, x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        # TensorRT's FP8 product takes one constant scale for its inputs, so the tokens' scales stay outside it.
        sizes, one = scale_of(x, TOPS[FP8]), scales.new_ones(())
        inputs = _node(
            "QuantizeLinear", x / sizes, one, like=codes, shape=x.shape, output_dtype=TensorProto.FLOAT8E4M3FN
        )
        left, right = (_node("DequantizeLinear", each, one, like=one, shape=each.shape) for each in (inputs, codes))
        return add_bias(left @ right.T * scales * sizes, x, bias)

    def tuned(self, x: Any, codes: Tensor, bias: Tensor | None, *scales: Tensor) -> Tensor:
        from tidehorn.executors.product_kernels import fp8_product

        return fp8_product(x, codes, bias, *scales)


def _rotate(rows: Tensor) -> Tensor:
    return (rows.float().reshape(-1, GROUP) @ HADAMARD.to(rows.device)).reshape(rows.shape)


@dataclass(frozen=True)
class CpuInt8Linear(Int8Linear):
    """INT8 weights and inputs, since a CPU is bound by arithmetic.

    Both are first rotated, which leaves their product as it is and spreads a token's outliers over their group. The
    inputs get 7 bits, with which a processor that lacks VNNI cannot saturate.
    """

    def encode(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return super().encode(_rotate(weight), dtype)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _rotate(super().decode(codes, scales))

    def plain(self, x: Tensor, codes: Tensor, bias: Tensor | None, *scales: Tensor) -> Tensor:
        sizes = scale_of(rotated := _rotate(x), 64)
        return add_bias((rotated / sizes).round() @ super().decode(codes, *scales).T * sizes, x, bias)

    def exported(self, x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        sizes = (rotated := _rotate(x)).abs().amax(-1, keepdim=True)  # if one is 0, so is its row's product
        step, middle = torch.tensor(1 / 64), torch.tensor(64, dtype=torch.uint8)
        inputs = _node("QuantizeLinear", rotated / sizes, step, middle, like=middle, shape=x.shape)
        arguments, shape = (inputs, codes.T, step, scales, middle), (*x.shape[:-1], len(codes))
        return add_bias(
            _node("com.microsoft::MatMulIntegerToFloat", *arguments, like=step, shape=shape) * sizes, x, bias
        )

    tuned = plain


@dataclass(frozen=True)
class CpuInt4Linear(Int4Linear):
    """The same weights, in ONNX Runtime's own operator. That rounds each group of inputs to 8 bits."""

    def exported(self, x: Tensor, codes: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        unsigned = _node("BitwiseXor", codes, torch.tensor(0x88, dtype=torch.uint8), like=codes)
        product = _node(
            "com.microsoft::MatMulNBits", x.float(), unsigned.view(len(codes), -1, GROUP // 2), scales.float(),
            like=HADAMARD, shape=(*x.shape[:-1], len(codes)),
            K=x.shape[-1], N=len(codes), bits=4, block_size=GROUP, accuracy_level=4,
        )  # fmt: skip
        return add_bias(product, x, bias)
