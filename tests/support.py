import os
import queue
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import torch
import transformers
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from benchmarks import accuracy
from benchmarks.parity import relative_error
from tidehorn.manifest import engine_folder
from tidehorn_build.build import build
from tidehorn_build.checkpoint import locate
from tidehorn_build.recipe import Recipe

ROOT = Path(__file__).parents[1]
CUDA = torch.cuda.is_available()
CLIP = ROOT / "build_tools/tidehorn_build/demo.flac"
CLIENT_PYTHON = os.environ.get("TIDEHORN_CLIENT_PYTHON", sys.executable)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For tests that run on the GPU if there is one. The budget lets several models share it.
QUICK = {"executor": "torch", "dtype": "float32", "memory_budget": "1GiB"}
# Fails any request that would wait for a kernel to be compiled or loaded.
NO_LATE_KERNELS = """
from triton import knobs
def refuse(**details):
    raise RuntimeError(f"{details['repr']} was not made ready at start-up")
def load(self, args, load=TritonPythonModel.load):
    load(self, args)
    knobs.runtime.jit_cache_hook = refuse
TritonPythonModel.load = load
"""
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float8_e4m3fn: 1e-2}


def checkpoint(hub_id):
    """TIDEHORN_MODELS names a folder of checkpoints for machines that cannot reach the hub."""
    local = os.environ.get("TIDEHORN_MODELS")
    return Path(local, hub_id.split("/")[1]) if local else locate(hub_id, Path())


def built(source, repository, name="model", **options):
    build(Recipe(model=str(source), **options), name, repository)
    return engine_folder(repository, name)


def patch_engine(folder, source):
    """Has the server run this code before it loads the engine."""
    with open(folder / "model.py", "a", encoding="utf-8") as file:
        file.write(source)


def assert_close(result, reference, dtype):
    assert result.shape == reference.shape
    assert relative_error(result, reference) < TOLERANCE[dtype]


def tidehorn(*arguments, python=sys.executable, **options):
    command = [python, "-m", "tidehorn_build", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)


def read_wave(path):
    """16 kHz float samples, by another route than the server's."""
    resampler = av.AudioResampler("s16", "mono", 16000)
    with av.open(str(path)) as container:
        frames = [piece for frame in (*container.decode(audio=0), None) for piece in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(np.float32) / 32768


def words(text):
    return " ".join("".join(c for c in text.lower() if c.isalnum() or c in " '").split())


def word_error_rate(truths, texts):
    return accuracy.word_error_rate(checkpoint("openai/whisper-tiny"), truths, texts)


def tensors(inputs, library=grpc):
    """An array is sent as it is. Anything else is one row: of strings, INT32, FP32 or BOOL."""
    result = []
    for name, value in inputs.items():
        if not isinstance(value, np.ndarray):
            first = value[0] if isinstance(value, list) else value
            value = np.array(value, {int: np.int32, float: np.float32, bool: bool}.get(type(first), object)).reshape(
                1, -1
            )
        result.append(library.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value))
    return result


def infer(server, model, outputs=None, request_id="", **inputs):
    """A plain unary tritonclient call."""
    wanted = outputs and [grpc.InferRequestedOutput(name) for name in outputs]
    with grpc.InferenceServerClient(server.grpc) as client:
        return client.infer(model, tensors(inputs), outputs=wanted, request_id=request_id, client_timeout=300)


def whisper_oracle(source, paths, device="cpu", dtype=torch.float32, **options):
    """transformers' greedy tokens and text for each file."""
    processor = transformers.WhisperProcessor.from_pretrained(source)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source, dtype=dtype).to(device)
    features = processor([read_wave(path) for path in paths], sampling_rate=16000, return_tensors="pt").input_features
    end = processor.tokenizer.eos_token_id
    rows = [row for part in features.split(16) for row in model.generate(part.to(device, dtype), **options).tolist()]
    tokens = [[token for token in row if token < end] for row in rows]
    return tokens, [processor.tokenizer.decode(row).strip() for row in tokens]


@contextmanager
def streaming(server, model, request_id="", ends=False, **inputs):
    """A plain tritonclient stream. Gives a queue of (result, error).

    It is cancelled unless it `ends`. Triton 2.51 can lose track of a request that is cancelled just as it finishes.
    """
    responses = queue.Queue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        client.async_stream_infer(model, tensors(inputs), request_id=request_id)
        try:
            yield responses
            if ends:
                client.stop_stream()
        finally:
            client.stop_stream(cancel_requests=True)


def call(server, model="smol", **inputs):
    """Every response, up to the one that is flagged as final."""
    results = []
    with streaming(server, model, ends=True, **inputs) as responses:
        while not (results and results[-1].get_response().parameters["triton_final_response"].bool_param):
            result, error = responses.get(timeout=120)
            if error:
                raise error
            results.append(result)
    return results
