"""Runs Triton on a model repository, and leaves nothing behind when it stops."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import IO
from uuid import uuid4

import numpy as np
import psutil
import tritonclient.grpc as triton

from tidehorn.driver import require_gpu
from tidehorn.errors import SUPERVISED, TidehornError
from tidehorn.serving.drain import GRACE_SECONDS, Lines
from tidehorn.serving.tensors import ECHO
from tidehorn_build import triton_config, triton_program
from tidehorn_build.repository import built_models

ECHO_MODEL = "tidehorn_echo"
STOP_SECONDS = GRACE_SECONDS + 7  # until Triton is killed. The compose file and the pods allow longer.
PR_SET_PDEATHSIG = 1
# A model's shared memory is mapped anew each time it grows. In steps of 1 MiB, a first crowd of uploads pays for that.
MEMORY_STEP = f"--backend-config=python,shm-growth-byte-size={8 << 20}"
# What Triton logs as errors on every machine without a GPU, though nothing is wrong.
HARMLESS = re.compile(rb"pinned system memory|CudaDriverHelper|unable to create stream for|^Signal \(15\)")


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    http: str  # host:port
    grpc: str
    metrics: str


def _claim_ports(host: str, ports: tuple[int, ...]) -> list[int]:
    """Checks that each is free, or readiness could be read from another server. Port 0 takes any."""
    with ExitStack() as sockets:
        claimed = []
        for port in ports:
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                claimed.append(
                    sockets.enter_context(socket.create_server((host, port), family=family)).getsockname()[1]
                )
            except OSError as error:
                raise TidehornError(
                    f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}. "
                    "Choose others with --host, --http-port, --grpc-port and --metrics-port."
                ) from None
        return claimed


def _link_models(repository: Path, view: Path) -> None:
    """Triton gets a folder of links, which adds the echo model and leaves out first builds that are not done."""
    folders = {path.parent for path in repository.resolve().glob("[!.]*/[!.]*")}
    if not folders:
        raise TidehornError(f"{repository} has no models. List some in its models.toml, or run `tidehorn build MODEL`.")
    triton_config.write_stage(view / ECHO_MODEL, ECHO, max_batch_size=1)
    for folder in folders:
        (view / folder.name).symlink_to(folder)


def listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), timeout=1):
        return True
    return False


def _wait_until_ready(server: Server) -> None:
    while server.process.poll() is None:
        # Triton opens its ports one by one once every model has loaded, and exits if one does not.
        if all(map(listens, (server.grpc, server.http, server.metrics))) and server.process.poll() is None:
            return
        time.sleep(0.05)
    raise TidehornError("Triton stopped before it was ready. Its messages, above, say why.")


def check_round_trip(url: str) -> None:
    numbers = np.arange(1, 65, dtype=np.float32)[None]
    sent = triton.InferInput("NUMBERS", numbers.shape, "FP32").set_data_from_numpy(numbers)
    client = triton.InferenceServerClient(url, channel_args=[("grpc.enable_http_proxy", 0)])
    with client, suppress(triton.InferenceServerException):
        if np.array_equal(client.infer(ECHO_MODEL, [sent]).as_numpy("DOUBLED"), 2 * numbers):
            return
    raise TidehornError(
        f"This tritonserver misreads tensors with numpy {np.__version__}. Older ones need: pip install 'numpy<2'"
    )


def _relay(log: IO[bytes]) -> None:
    with log:
        for line in log:
            if not HARMLESS.search(line):
                os.write(2, line)


def _stop(process: subprocess.Popen[bytes], lines: Lines, memory_prefix: str) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    try:
        if process.poll() is None:
            lines.drain()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
    finally:  # a second Ctrl-C cuts the wait short
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for region in Path("/dev/shm").glob(f"{memory_prefix}*"):
            region.unlink(missing_ok=True)


@contextmanager
def serving(
    repository: Path,
    host: str = "127.0.0.1",
    ports: tuple[int, ...] = (0, 0, 0),
    supervised: bool = False,
    **flags: str,
) -> Iterator[Server]:
    """Gives the server once it is ready. `ports` are for HTTP, gRPC and metrics, and `flags` are more of Triton's."""
    if any(manifest.device == "cuda" for manifest in built_models(repository)):
        require_gpu()  # Triton would refuse too, but without saying what to do
    http, grpc, metrics = _claim_ports(host, ports)
    bracketed = f"[{host}]" if ":" in host else host
    memory_prefix = f"tidehorn_{uuid4().hex[:12]}_"
    with tempfile.TemporaryDirectory(prefix="tidehorn-") as scratch, closing(Lines()) as lines:
        _link_models(repository, Path(scratch, "models"))
        command, environment = triton_program.command(Path(scratch))
        options = {
            "model-repository": Path(scratch, "models"),
            "http-address": f"ipv6:{host}" if ":" in host else host,
            "grpc-address": bracketed,
            "metrics-address": f"ipv6:{host}" if ":" in host else host,
            "http-port": http,
            "grpc-port": grpc,
            "metrics-port": metrics,
            "allow-gpu-metrics": "false",
            "log-info": "false",
            "exit-timeout-secs": GRACE_SECONDS,
            "backend-config": f"python,shm-region-prefix-name={memory_prefix}",
        } | {name.replace("_", "-"): value for name, value in flags.items()}
        command += ["--disable-auto-complete-config", MEMORY_STEP]
        prctl = ctypes.CDLL(None).prctl
        process = subprocess.Popen(
            [*command, *(f"--{name}={value}" for name, value in options.items())],
            env=environment | lines.environment | ({SUPERVISED: "1"} if supervised else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a terminal's Ctrl-C comes here alone, and the stubs can be killed as a group
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),  # it stops even if this process is killed
        )
        relay = Thread(target=_relay, args=[process.stdout], daemon=True)
        try:
            relay.start()
            local = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, bracketed)
            server = Server(process, f"{local}:{http}", f"{local}:{grpc}", f"{local}:{metrics}")
            _wait_until_ready(server)
            check_round_trip(server.grpc)
            yield server
        finally:
            _stop(process, lines, memory_prefix)
            relay.join(1)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def supervising(repository: Path, host: str, ports: tuple[int, ...]) -> Generator[Server]:
    """Gives the server each time that it is ready, and starts it again when any of its models' processes dies.

    Triton would leave that model's clients waiting, and go on calling itself healthy. Killing it ends their
    connections, and fails every health check until the models are back.
    """
    while True:
        with serving(repository, host, ports, supervised=True) as server:
            triton_process = psutil.Process(server.process.pid)
            watched = [triton_process, *triton_process.children()]
            yield server
            while all(map(_alive, watched)):
                time.sleep(0.2)
            print("A model's process has died, so Triton is being started again.", file=sys.stderr, flush=True)
            server.process.kill()
            server.process.wait()
        ports = tuple(int(address.rpartition(":")[2]) for address in (server.http, server.grpc, server.metrics))
