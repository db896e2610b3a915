"""Real TensorRT plans. TensorRT-RTX builds them without a GPU, but needs one to open them."""

import onnx
import pytest

from tests.support import CUDA, built
from tidehorn.executors import onnx_path, plans, tensor_rt
from tidehorn.manifest import Manifest
from tidehorn.program import Program

TRT_DTYPES = {"float16": "HALF", "float32": "FLOAT", "bfloat16": "BF16", "int32": "INT32"}
TRT_DTYPES |= {"int8": "INT8", "uint8": "INT4", "float8_e4m3fn": "FP8"}


def shape(weight):
    return (weight.shape[0], 2 * weight.shape[1]) if weight.dtype == "uint8" else weight.shape


def check_plans(folder):
    manifest, program = Manifest.read(folder), Program.read(folder)
    for name, block in program.blocks.items():
        path, sizes = onnx_path(folder, name), list(manifest.executors[name])
        definition = plans.Definition(block, path, sizes)
        network = definition.network
        found = [
            *map(network.get_input, range(network.num_inputs)),
            *map(network.get_output, range(network.num_outputs)),
        ]
        assert [(tensor.name, tensor.dtype.name, tuple(tensor.shape)) for tensor in found] == [
            (tensor, TRT_DTYPES[spec.dtype], shape(spec) if tensor in block.weights else (-1, *spec.shape))
            for tensor, spec in (block.inputs | block.weights | block.outputs).items()
        ]
        profiles = [[each[0] for each in profile.get_shape("x0")] for profile in definition.profiles]
        assert profiles == [[size] * 3 for size in sizes]
        plan = plans.plan_path(path).read_bytes()
        assert all(tensor.name.encode() in plan for tensor in found)
        if CUDA:
            runtime = plans.library().Runtime(plans.logger())
            engine = runtime.deserialize_cuda_engine(plan)
            assert engine.num_io_tensors == len(found)
            assert [engine.get_tensor_profile_shape("x0", index)[2][0] for index in range(len(sizes))] == sizes
            del engine


@pytest.fixture(scope="module")
def folder(small_whisper, tmp_path_factory):
    return built(small_whisper, tmp_path_factory.mktemp("plans"), device="cuda", max_batch_size=4, max_step_tokens=24)


def test_plans_have_the_blocks_tensors_and_a_fixed_profile_for_each_bucket(folder):
    sizes = {name.partition("-")[0]: list(by_size) for name, by_size in Manifest.read(folder).executors.items()}
    assert sizes == {"encode": [1, 2, 4], "decode": [1, 16, 24], "head": [1, 4]}
    check_plans(folder)


def test_layers_share_blocks(folder):
    stages = Program.read(folder).passes["decode"].stages
    assert [stage.block for stage in stages[::2]] == ["decode-0", "decode-1", "decode-2", "decode-1", "decode-3"]


def test_products_accumulate_in_float32(folder):
    for path in folder.glob("blocks/*.onnx"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        products = [types[node.output[0]] for node in graph.node if node.op_type in ("Gemm", "MatMul")]
        assert set(products) == {onnx.TensorProto.FLOAT}


def test_a_plan_from_another_tensorrt_is_compiled_again(folder, capsys):
    source = onnx_path(folder, "head-0")
    own = plans.plan_path(source)
    own.rename(source.with_suffix(".tensorrt-10.0-NVIDIA_T4.plan"))
    plan = tensor_rt.read_plan(Program.read(folder).blocks["head-0"], source, [1, 4])
    assert own.read_bytes() == plan
    message = capsys.readouterr().err
    assert "tensorrt-10.0-NVIDIA_T4" in message and plans.library().__version__ in message
    check_plans(folder)
