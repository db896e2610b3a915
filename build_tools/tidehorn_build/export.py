"""Writes a traced model's weights, and its blocks as ONNX."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from tidehorn.errors import TidehornError
from tidehorn.executors.eager import Eager, Instruction
from tidehorn.models.layers import Weight
from tidehorn.operators import Operator
from tidehorn.program import Block
from tidehorn.quantised import declare_int4

SHARD_BYTES = 256 << 20  # a build holds about this much of the weights at a time


def write_weights(weights: Iterable[tuple[str, Weight]], folder: Path) -> list[str]:
    files: list[str] = []
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        files.append(f"weights-{len(files):03}.safetensors")
        try:
            safetensors.torch.save_file(shard, folder / files[-1])
        except safetensors.SafetensorError as error:
            raise TidehornError(f"Cannot write {folder / files[-1]}: {error}") from None
        (folder / files[-1]).chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner reads
        shard.clear()

    for name, weight in weights:
        if shard and weight.meta.nbytes + sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            flush()
        shard[name] = weight.make().to(weight.meta.dtype).contiguous()
        if shard[name].itemsize > 1 and not all(bound.isfinite() for bound in shard[name].aminmax()):
            raise TidehornError(f"Weight {name} is not finite in {weight.meta.dtype}. Try a wider --dtype.")
    flush()
    return files


def write_onnx(block: Block, path: Path) -> None:
    """The graph's inputs are the block's inputs, then its weights."""
    inputs = [spec.empty(2, device="cpu") for spec in block.inputs.values()]
    weights = [spec.empty(device="cpu") for spec in block.weights.values()]
    calls = [Instruction(Operator.of(call).exported, call.inputs, [call.output]) for call in block.calls]
    size = torch.export.Dim("size")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        exported = torch.onnx.export(
            Eager(block, calls).eval(),
            (*inputs, *weights),
            input_names=[*block.inputs, *block.weights],
            output_names=list(block.outputs),
            dynamic_shapes=((*[{0: size}] * len(inputs), *[None] * len(weights)),),
            opset_version=21,
            dynamo=True,
            verbose=False,
        )
    assert exported
    declare_int4(exported.model.graph)
    for node in exported.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of the machine that built it
    path.parent.mkdir(exist_ok=True)
    exported.save(path)
