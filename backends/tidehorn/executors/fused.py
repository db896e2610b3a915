"""Runs a block on the GPU without TensorRT: cuBLAS for matrix products, and fused kernels for the work around them."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tidehorn.executors import Run, dense_kernels
from tidehorn.executors.eager import Eager, Instruction
from tidehorn.executors.vector_kernel import vector_product
from tidehorn.operators import Activation, Add, Linear, Norm, Operator
from tidehorn.program import Block, Call
from tidehorn.quantised import Fp8Linear


def _gelu_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLAS's GELU is the tanh form. It is within 5e-4 of the exact one, which is as close as 16 bits round."""
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


class _Fuser:
    """Takes a block's calls from the front, in runs that one kernel can do."""

    def __init__(self, block: Block, one_token: bool) -> None:
        self.block, self.calls, self.one_token = block, list(block.calls), one_token

    def _is(self, index: int, kind: type[Operator]) -> bool:
        return index < len(self.calls) and isinstance(Operator.of(self.calls[index]), kind)

    def _feeds_only(self, value: str, index: int, kind: type[Operator]) -> bool:
        readers = [at for at, call in enumerate(self.calls) if value in call.inputs]
        return self._is(index, kind) and readers == [index] and value not in self.block.outputs

    def _take(self, value: str, kind: type[Operator]) -> Call | None:
        return self.calls.pop(0) if self._feeds_only(value, 0, kind) else None

    def _wants_fp8(self, call: Call) -> bool:
        """Whether the call that was just taken can make its result FP8, for the product after it."""
        return (
            not self.one_token and call.settings.get("groups", 1) == 1 and self._feeds_only(call.output, 0, Fp8Linear)
        )

    def _vector_product(self) -> Instruction | None:
        first = self.calls[0]
        normed = self._is(0, Norm) and first.settings["groups"] == 1 and self._feeds_only(first.output, 1, Linear)
        if not (normed or self._is(0, Linear)):
            return None
        norm = self.calls.pop(0) if normed else None
        linear = self.calls.pop(0)
        activation = self._take(linear.output, Activation)
        add = self._take((activation or linear).output, Add)
        inputs = norm.inputs if norm else [linear.inputs[0], None, None]
        form = partial(
            vector_product,
            Norm(**norm.settings) if norm else None,
            Activation(**activation.settings) if activation else None,
        )
        residual = next(name for name in add.inputs if name != (activation or linear).output) if add else None
        return Instruction(form, [*inputs, residual, *linear.inputs[1:]], [(add or activation or linear).output])

    def _any_size(self) -> Instruction:
        call = self.calls.pop(0)
        operator = Operator.of(call)
        # An added weight is broadcast, which the kernel does not do.
        adds = isinstance(operator, Add) and call.inputs[1] not in self.block.weights
        if adds and self._is(0, Norm) and self.calls[0].inputs[0] == call.output:
            norm = self.calls.pop(0)
            return Instruction(
                partial(dense_kernels.add_norm, Norm(**norm.settings), fp8=self._wants_fp8(norm)),
                [*call.inputs, *norm.inputs[1:]],
                [norm.output, call.output],
            )
        if isinstance(operator, Norm):
            x, *weights = call.inputs
            form = partial(dense_kernels.add_norm, operator, fp8=self._wants_fp8(call))
            return Instruction(form, [x, None, *weights], [call.output])
        if isinstance(operator, Activation):
            form = partial(dense_kernels.activate, operator, fp8=self._wants_fp8(call))
            return Instruction(form, call.inputs, [call.output])
        biased = type(operator) is Linear and call.inputs[2] and self.block.weights[call.inputs[2]].dtype != "float32"
        if biased and self._feeds_only(call.output, 0, Activation) and self.calls[0].settings["kind"] == "gelu":
            return Instruction(_gelu_product, call.inputs, [self.calls.pop(0).output])
        return Instruction(operator.tuned, call.inputs, [call.output])

    def instructions(self) -> Iterator[Instruction]:
        while self.calls:
            yield (self.one_token and self._vector_product()) or self._any_size()


class Fused:
    def __init__(self, block: Block) -> None:
        self.many, self.one = (Eager(block, list(_Fuser(block, one).instructions())) for one in (False, True))

    def _run(self, weights: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
        one_token = len(inputs[0]) == 1 and inputs[0].ndim < 3
        return (self.one if one_token else self.many).forward(*inputs, *weights)

    def bind(self, weights: Sequence[Tensor]) -> Run:
        return partial(self._run, weights)
