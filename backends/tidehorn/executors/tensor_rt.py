"""Runs a block as a TensorRT plan. Weights are inputs, so every layer with the same block shares the plan."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from tidehorn.device import Device
from tidehorn.errors import TidehornError
from tidehorn.executors import Run, plans
from tidehorn.executors.eager import Eager
from tidehorn.manifest import ExecutorName
from tidehorn.program import Block

TOLERANCES = {torch.bfloat16: 0.04, torch.float8_e4m3fn: 0.08}  # an FP8 input near a boundary rounds either way


def _keep(path: Path, content: bytes) -> None:
    """Saves the next start some compiling, if the repository is writable. A reader never sees half a file."""
    draft = path.with_name(f"{uuid4().hex}.part")
    with suppress(OSError):
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_plan(block: Block, onnx: Path, sizes: list[int]) -> bytes:
    path = plans.plan_path(onnx)
    if path.exists():
        return path.read_bytes()
    others = ", ".join(other.name for other in onnx.parent.glob(f"{onnx.stem}.*.plan"))
    print(f"Compiling {path.name}, since the model came with {others or 'no plan'}", file=sys.stderr, flush=True)
    plan = plans.Definition(block, onnx, sizes).compile()
    _keep(path, plan)
    return plan


class TensorRT:
    def __init__(self, block: Block, onnx: Path, by_size: dict[int, ExecutorName], device: Device) -> None:
        trt = plans.library()
        device.enter()
        self.block, self.device, self.path = block, device.torch, plans.plan_path(onnx)
        self.runtime = trt.Runtime(plans.logger())
        self.engine = self.runtime.deserialize_cuda_engine(read_plan(block, onnx, list(by_size)))
        if self.engine is None:
            raise TidehornError(f"TensorRT cannot load {self.path}. Delete it, and it is compiled again at start-up.")
        self.config = self.engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # Buckets never run at the same time, so they share their scratch memory.
        self.scratch = device.zeros(max(1, self.engine.device_memory_size_v2), dtype=torch.uint8)
        profiles = {index: size for index, size in enumerate(by_size) if by_size[size] == "tensorrt"}
        if plans.is_rtx():
            self._open_with_kernel_cache(trt, profiles)
        else:
            self._open(profiles)

    def _open_with_kernel_cache(self, trt: Any, profiles: dict[int, int]) -> None:
        path = self.path.with_suffix(f".{plans.gpu_stamp()}.kernels")
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.kernels = self.config.create_runtime_cache()
        cached = path.exists() and self.kernels.deserialize(path.read_bytes())
        self.config.set_runtime_cache(self.kernels)
        self._open(profiles)
        if not cached:
            _keep(path, bytes(self.kernels.serialize()))

    def _open(self, profiles: dict[int, int]) -> None:
        """Makes a context for each bucket and checks it, which is also when it compiles."""
        weights = [spec.random(device=self.device) for spec in self.block.weights.values()]
        self.contexts: dict[int, Any] = {}
        self.stream = torch.cuda.Stream()  # TensorRT synchronises more than it needs to on the default stream
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for profile, size in profiles.items():
                context = self.contexts[size] = self.engine.create_execution_context(self.config)
                if context is None:
                    raise TidehornError(f"TensorRT cannot run {self.path} on this GPU. Its log, above, says why.")
                context.set_optimization_profile_async(profile, self.stream.cuda_stream)
                context.set_device_memory(self.scratch.data_ptr(), len(self.scratch))
                for name, spec in self.block.inputs.items():
                    context.set_input_shape(name, (size, *spec.shape))
                self._check(weights, size)

    def _check(self, weights: Sequence[Tensor], size: int) -> None:
        """Compilers have faults, and a wrong plan can still write plausible text."""
        inputs = [spec.random(size, device=self.device) for spec in self.block.inputs.values()]
        expected = Eager(self.block).forward(*inputs, *weights)
        allowed = max(TOLERANCES.get(weight.dtype, 5e-3) for weight in weights)
        for result, reference in zip(self._run(weights, *inputs), expected):
            if not (result - reference).float().norm() <= allowed * reference.float().norm():
                raise TidehornError(
                    f"{self.path} gives wrong results at size {size} on this GPU. "
                    "Install another release of TensorRT, or build the model with --executor torch."
                )

    def _run(self, weights: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
        block, size = self.block, len(inputs[0])
        outputs = [spec.empty(size, device=self.device) for spec in block.outputs.values()]
        context = self.contexts[size]
        for name, tensor in zip((*block.inputs, *block.weights, *block.outputs), (*inputs, *weights, *outputs)):
            context.set_tensor_address(name, tensor.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError(f"TensorRT failed to run {self.path.name} at size {size}")
        return outputs

    def bind(self, weights: Sequence[Tensor]) -> Run:
        return partial(self._run, weights)
