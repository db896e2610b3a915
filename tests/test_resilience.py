"""Bad values, failing steps, slow readers, reloads and damaged files, against the real server."""

import json
import resource
import socket
import time

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tritonclient.utils import InferenceServerException

from tests.families import write_family
from tests.support import CUDA, QUICK, built, call, patch_engine, streaming, tidehorn
from tidehorn.errors import TidehornError
from tidehorn.serving.tensors import TEXT
from tidehorn_build.server import serving
from tidehorn_client import Client, ServerError

# Makes the engine run out of memory, for real, in any step that holds a sequence with the seed 13.
SABOTAGE = """
import torch
from tidehorn.decoding.runner import Runner
start = Runner.start
def greedy_start(self, step):
    if any(row.sequence.sampling.seed == 13 and row.sequence.sampling.max_tokens == 13 for row in step.rows):
        torch.empty(1 << 50, device=self.device.torch)
    start(self, step)
Runner.start = greedy_start
"""
pytestmark = [pytest.mark.gpu] * CUDA


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("resilience")
    for name in "llama", "mamba":
        write_family(name, root / name)
    folder = built(
        root / "llama", root / "built", "short", max_sequence_length=24, max_batch_size=16, max_step_tokens=16, **QUICK
    )
    patch_engine(folder, SABOTAGE)
    built(
        root / "mamba", root / "built", "long", max_sequence_length=10**6, max_batch_size=2, max_step_tokens=16, **QUICK
    )
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(root / "built", model_control_mode="explicit", load_model="*") as running:
        yield running


def values(port):
    shape = st.tuples(st.just(1), *(st.integers(1, 4) if size < 0 else st.just(size) for size in port.dims))
    if port.dtype is np.object_:
        texts = st.binary(max_size=9) | st.text(max_size=9).map(str.encode) | st.sampled_from([b"json", b"regex"])
        return arrays(object, shape, elements=texts)
    return arrays(port.dtype, shape) | arrays(port.dtype, shape, elements=st.integers(0, 3).map(port.dtype))


def requests(stage, required):
    ports = {name: port for name, port in stage.inputs.items() if name not in ("JOB", "ARRIVAL", "stop")}
    names = st.lists(st.sampled_from(sorted(ports)), max_size=4, unique=True)
    return names.flatmap(lambda own: st.fixed_dictionaries({name: values(ports[name]) for name in [required, *own]}))


@settings(max_examples=250, derandomize=True, deadline=None)
@given(
    st.tuples(st.just("short"), requests(TEXT.preprocess, "text_input"))
    | st.tuples(st.just("short_engine"), requests(TEXT.engine, "input_ids"))
)
def test_any_request_is_answered_or_called_invalid(server, case):
    try:
        assert call(server, case[0], **case[1])
    except InferenceServerException as error:
        assert "invalid request" in str(error)


def test_a_thousand_stop_words_are_refused(server):
    with pytest.raises(InferenceServerException, match="stop_words"):
        call(server, "short", text_input="a", stop_words=list(map(str, range(1000))))


def test_running_out_of_memory_fails_that_step_alone(server):
    with Client(server.grpc) as client:
        before = client.generate("aaab", "short")
        with pytest.raises(ServerError, match=r"a decoding step failed.*allocate"):
            client.generate("aaab", "short", seed=13, max_tokens=13)
        assert client.generate("aaab", "short") == before


def test_a_client_that_stops_reading_stalls_no_other(server):
    body = json.dumps({"text_input": "Hi", "end_id": -1, "stream": True, "return_log_probs": True})
    head = f"POST /v2/models/long/generate_stream HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", int(server.http.split(":")[1])))
        deaf.sendall((head + body).encode())
        time.sleep(3)
        assert deaf.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        for url in server.grpc, f"http://{server.http}":
            with Client(url) as client:
                assert (
                    sum(piece.output_tokens for piece in client.stream("Hi", "long", max_tokens=200, end_id=-1)) == 200
                )


def test_a_full_disk_during_a_build_leaves_the_old_model(server, root):
    before = sorted((path, path.stat().st_size) for path in (root / "built").rglob("*") if path.is_file())
    flags = ["--repository", root / "built", "--name", "short", "--device", "cpu", "--executor", "torch"]
    result = tidehorn(
        "build", root / "llama", *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99_999,) * 2)
    )
    assert result.returncode == 1 and "Cannot write" in result.stderr and "Traceback" not in result.stderr
    assert sorted((path, path.stat().st_size) for path in (root / "built").rglob("*") if path.is_file()) == before
    assert call(server, "short", text_input="a")


def test_reloads_finish_the_requests_in_flight_and_leak_nothing(server, full):
    triton, marks = psutil.Process(server.process.pid), []
    inputs = {"input_ids": [1], "end_id": -1, "streaming": True, "max_tokens": 60}
    with grpc.InferenceServerClient(server.grpc) as client:
        client.unload_model("long")
        for _ in range(20 if full else 6):
            with streaming(server, "long_engine", ends=True, **inputs) as responses:
                written = responses.get(timeout=30)[0].as_numpy("output_ids").size
                client.unload_model("long_engine")
                while written < 60:
                    written += responses.get(timeout=30)[0].as_numpy("output_ids").size
            stubs = [child for child in triton.children() if "long_engine" in str(child.cmdline())]
            assert not psutil.wait_procs(stubs, timeout=30)[1]
            client.load_model("long_engine")
            regions = {area.path for area in triton.memory_maps() if area.path.startswith("/dev/shm")}
            marks.append((len(triton.children()), len(regions), triton.num_fds(), triton.memory_info().rss >> 20))
    assert np.all(np.subtract(marks[-1], marks[2]) <= (0, 0, 2, 20)), marks


@pytest.mark.parametrize(
    "pattern",
    ["weights-000.safetensors", "blocks/head-0.onnx", pytest.param("blocks/head-0.*.plan", marks=pytest.mark.gpu)],
)
def test_a_truncated_file_is_named_at_load(root, tmp_path, capfd, pattern):
    executor = "tensorrt" if "plan" in pattern else "onnxruntime" if "onnx" in pattern else "torch"
    [path] = built(root / "mamba", tmp_path, executor=executor, max_batch_size=1, max_step_tokens=1).glob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(TidehornError, match="before it was ready"), serving(tmp_path):
        pass
    assert path.name in capfd.readouterr().err
