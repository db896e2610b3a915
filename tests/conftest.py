import json
import os
import socket
from pathlib import Path

import pytest
import torch

from benchmarks.checkpoints import WHISPER_TINY, random_model, write_whisper
from tests.support import CUDA, built, checkpoint
from tidehorn_build.server import serving

if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the soak and accuracy tests at their full sizes")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not CUDA:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.getoption("full")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Kernels run on the GPU if there is one, else in Triton's interpreter."""
    if request.param == "cpu" and CUDA:
        pytest.skip("kernels are compiled here, not interpreted")
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def kernel_dtype(request, kernel_device):
    if request.param == torch.bfloat16 and kernel_device == "cpu":
        pytest.skip("the interpreter has no bfloat16")
    return request.param


@pytest.fixture(scope="session")
def recordings():
    """Real speech, which the repository does not hold. docs/development.md describes the folder."""
    folder = Path(os.environ.get("TIDEHORN_SPEECH", Path(__file__).parents[2] / "shared" / "speech"))
    if not folder.exists():
        pytest.skip("needs the speech set")
    clips = map(json.loads, (folder / "manifest.jsonl").read_bytes().splitlines())
    return [clip | {"path": folder / clip["audio"]} for clip in clips]


@pytest.fixture(scope="session")
def librispeech(recordings):
    return [clip for clip in recordings if clip["audio"].startswith("librispeech/")]


@pytest.fixture(scope="session")
def speech_repository(tmp_path_factory):
    """It is moved after the build, to a path with a space and an accent."""
    first = tmp_path_factory.mktemp("speech") / "first"
    built(checkpoint("openai/whisper-tiny"), first, "tiny", device="cpu")
    return first.rename(first.with_name("modèles bâtis"))


@pytest.fixture(scope="session")
def server(speech_repository):
    with serving(speech_repository) as running:
        yield running


@pytest.fixture(scope="session")
def small_whisper(tmp_path_factory):
    """A checkpoint that builds in a moment."""
    folder = tmp_path_factory.mktemp("small-whisper")
    geometry = WHISPER_TINY | {"d_model": 48, "encoder_layers": 2, "decoder_layers": 2}
    write_whisper(random_model("cpu", torch.float32, **geometry), folder)
    return folder


@pytest.fixture
def unused_address():
    """A port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
