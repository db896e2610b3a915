"""Runs a block on the CPU, from the same ONNX that TensorRT compiles."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from tidehorn.errors import readable
from tidehorn.executors import Run
from tidehorn.program import Block

MAX_THREADS = 16  # each layer's session has threads of its own
ELEMENTS = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.float8_e4m3fn: onnx.TensorProto.FLOAT8E4M3FN,
    torch.int32: onnx.TensorProto.INT32,
    torch.int8: onnx.TensorProto.INT8,
    torch.uint8: onnx.TensorProto.UINT8,
}
CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by item size, since numpy lacks some of those types


@cache
def _share_one_arena() -> None:
    """Otherwise each layer's session would keep its largest activations for good."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


class OnnxRuntime:
    def __init__(self, block: Block, path: Path) -> None:
        _share_one_arena()
        self.block = block
        # The weights turn from inputs into initializers, which ONNX Runtime can prepack.
        with readable(path):
            model = onnx.load_model_from_string(path.read_bytes())
            if not (model.graph.output and model.opset_import):
                raise ValueError("it is cut short")
        for argument in model.graph.input[len(block.inputs) :]:
            weight = model.graph.initializer.add(
                name=argument.name,
                data_type=argument.type.tensor_type.elem_type,
                dims=block.weights[argument.name].shape,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            weight.external_data.add(key="location", value="given-in-memory")
        del model.graph.input[len(block.inputs) :]
        self.model = model.SerializeToString()

    def bind(self, weights: Sequence[Tensor]) -> Run:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would plan, and keep, memory for every token count it meets
        options.intra_op_num_threads = min(torch.get_num_threads(), MAX_THREADS)
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # 1.30 fuses FP8 nodes as if integer
        # Mixers run on PyTorch's threads between blocks, so these must go idle as soon as a block ends.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        values = [
            onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                weight.view(CARRIERS[weight.itemsize]).numpy(), ELEMENTS[weight.dtype]
            )
            for weight in weights
        ]
        options.add_external_initializers(list(self.block.weights), values)
        session = onnxruntime.InferenceSession(self.model, options, providers=["CPUExecutionProvider"])

        def run(*inputs: Tensor) -> list[Tensor]:
            outputs = [spec.empty(len(inputs[0]), device="cpu") for spec in self.block.outputs.values()]
            binding = session.io_binding()
            for bind, names, tensors in (
                (binding.bind_input, self.block.inputs, inputs),
                (binding.bind_output, self.block.outputs, outputs),
            ):
                for name, tensor in zip(names, tensors):
                    bind(name, "cpu", 0, ELEMENTS[tensor.dtype], tensor.shape, tensor.data_ptr())
            session.run_with_iobinding(binding)
            return outputs

        return run
