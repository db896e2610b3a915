"""The files in deploy/, through the tools that read them, and servers under real load and a real balancer."""

import asyncio
import json
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import docker
import kubernetes_validate
import pytest
import yaml

from tests.families import write_family
from tests.support import CLIP, ROOT, built, tidehorn, words
from tidehorn_build.server import serving
from tidehorn_client import AsyncClient, Client, ServerError


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=ROOT).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory, small_whisper):
    root = tmp_path_factory.mktemp("deploy")
    write_family("llama", root / "source")
    for name, source in ("text", root / "source"), ("speech", small_whisper):
        built(
            source,
            root / "built",
            name,
            device="cpu",
            executor="torch",
            max_sequence_length=8 if name == "speech" else 512,
        )
    return root / "built"


@needs("docker-compose")
def test_compose_publishes_only_on_loopback_and_mounts_what_exists():
    services = json.loads(output("docker-compose", "--profile", "*", "config", "--format", "json"))["services"]
    assert services.keys() == {"tidehorn", "cpu", "gateway", "prometheus", "grafana"}
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", []) if mount["type"] == "bind"]
    assert all((ROOT / mount["source"]).is_file() for mount in mounts)
    assert output("docker-compose", "config", "--services").split() == [b"tidehorn"]


@needs("kustomize")
def test_the_kubernetes_base_fits_the_api():
    resources = list(yaml.safe_load_all(output("kustomize", "build", "deploy/kubernetes")))
    assert {each["kind"] for each in resources} == {"ConfigMap", "Service", "Deployment", "HorizontalPodAutoscaler"}
    for resource in resources:
        kubernetes_validate.validate(resource, "1.31", strict=True)


def test_the_cpu_image_serves(tmp_path):
    try:
        engine = docker.from_env(timeout=3600)
    except docker.errors.DockerException:
        pytest.skip("needs a Docker daemon")
    image, _ = engine.images.build(
        path=str(ROOT), buildargs={"BASE": "python:3.12-bookworm", "EXTRAS": "gateway,triton"}
    )
    volumes = [f"{ROOT}/model_repository/models.toml:/models/models.toml:ro"]
    container = engine.containers.run(
        image, detach=True, volumes=volumes, ports={"8001/tcp": ("127.0.0.1", None)}, shm_size="1g"
    )
    try:
        assert any(line.startswith(b"Ready") for line in container.logs(stream=True))
        container.reload()
        with Client(f"127.0.0.1:{container.ports['8001/tcp'][0]['HostPort']}") as client:
            assert "coming in" in words(client.transcribe(CLIP).text)
    finally:
        container.remove(force=True)


@needs("perf_analyzer")
def test_the_load_test_runs_perf_analyzer_on_speech_and_on_streamed_text(repository, tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/1.json").write_bytes(b"{}")  # as an earlier run leaves
    with serving(repository) as server:
        for model, levels in ("speech", ["2"]), ("text", ["1", "2"]):
            flags = [*(f"--concurrency={level}" for level in levels), "--rounds", 1, "--words", 5, "--max-tokens", 8]
            result = tidehorn("load-test", "--model", model, "--url", server.grpc, "--output", tmp_path / model, *flags)
            assert result.returncode == 0, result.stderr
            rows = [line.split() for line in result.stdout.splitlines()[1:]]
            assert [row[0] for row in rows] == levels and {len(row) for row in rows} == {4 if model == "speech" else 6}
            assert all(float(row[1]) > 0 and float(row[2]) <= float(row[3]) for row in rows)
            assert (tmp_path / model / "latency.png").read_bytes().startswith(b"\x89PNG")


@needs("nginx")
def test_behind_nginx_a_server_can_be_stopped_under_load(repository, tmp_path):
    with ExitStack() as stack:
        leaving, background = stack.enter_context(ExitStack()), stack.enter_context(ThreadPoolExecutor(1))
        first, second = leaving.enter_context(serving(repository)), stack.enter_context(serving(repository))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"8001": first.grpc, "9001": second.grpc, "8100": address}
        settings = re.sub(
            r"127.0.0.1:(\d+)", lambda port: own[port[1]], (ROOT / "deploy/nginx.conf").read_text(encoding="utf-8")
        )
        (tmp_path / "nginx.conf").write_text(settings, encoding="utf-8")
        balancer = stack.enter_context(
            subprocess.Popen(["nginx", "-c", tmp_path / "nginx.conf", "-p", tmp_path, "-g", "daemon off;"])
        )
        stack.callback(balancer.terminate)
        while not (tmp_path / "nginx.pid").exists():
            assert balancer.poll() is None
            time.sleep(0.05)
        texts, refusals = [], []

        async def caller(client, until):
            while not until():
                try:
                    texts.append((await client.generate("aaab", "text", max_tokens=8, end_id=-1)).text)
                except ServerError as error:
                    refusals.append(error)

        async def load(until):
            async with AsyncClient(address) as client:
                await asyncio.wait_for(asyncio.gather(*(caller(client, until) for _ in range(8))), 60)

        def stopping():
            if len(texts) > 100 and not stopped:
                stopped.append(background.submit(leaving.close))
            return stopped and stopped[0].done()

        stopped = []
        asyncio.run(load(stopping))
        stopped[0].result()
        during, served = list(refusals), len(texts)
        asyncio.run(load(lambda: len(texts) > served + 100))
        with Client(address) as client, pytest.raises(ServerError) as cut:  # nginx can only reset a begun stream
            for _ in client.stream("aaab", "text", max_tokens=500, end_id=-1):
                second.process.kill()
    assert len(set(texts)) == 1 and refusals == during
    assert not [str(error) for error in (*refusals, cut.value) if error.status != "UNAVAILABLE"]
