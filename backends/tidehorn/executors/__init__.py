"""Executors run blocks: `tensorrt` on a GPU, `onnxruntime` on the CPU, and `torch` on either."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from tidehorn import quantised  # noqa: F401  (registers its operators)
from tidehorn.device import Device
from tidehorn.manifest import ExecutorName
from tidehorn.program import Block

Run = Callable[..., Sequence[Tensor]]  # contiguous inputs to contiguous outputs


class Executor(Protocol):
    """One block, made ready to run."""

    def bind(self, weights: Sequence[Tensor]) -> Run:
        """The block as a function of its inputs, with one layer's weights."""


def onnx_path(folder: Path, block: str) -> Path:
    return folder / "blocks" / f"{block}.onnx"


def open_executor(
    name: ExecutorName, block: Block, onnx: Path, by_size: dict[int, ExecutorName], device: Device
) -> Executor:
    """`by_size` names the executor of each of the block's buckets."""
    # Each is imported on demand, since its library may be absent or slow to load.
    if name == "tensorrt":
        from tidehorn.executors.tensor_rt import TensorRT

        return TensorRT(block, onnx, by_size, device)
    if name == "onnxruntime":
        from tidehorn.executors.onnx_runtime import OnnxRuntime

        return OnnxRuntime(block, onnx)
    if device.tuned:
        from tidehorn.executors.fused import Fused

        return Fused(block)
    from tidehorn.executors.eager import Eager

    return Eager(block)
