# ruff: noqa: B006
"""Builds a model of a real size from seeded random weights, checks its logits, and times it through Triton's gRPC."""

import asyncio
import gc
import json
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import torch
import transformers
import typer
from typer import Argument, Option

from benchmarks import checkpoints, parity, peers, profiling
from benchmarks.hardware import Ceilings
from benchmarks.speech import SpeechWorkload
from benchmarks.text import TextWorkload
from benchmarks.workload import Figures, Measure, Workload
from tidehorn.device import Device
from tidehorn.driver import has_gpu
from tidehorn.manifest import Manifest, engine_folder
from tidehorn.network import Network
from tidehorn.program import Program
from tidehorn_build.build import build as build_model
from tidehorn_build.server import serving
from tidehorn_client import AsyncClient

MODELS: dict[str, tuple[type[Workload], dict[str, Any]]] = {
    "whisper-large-v3": (SpeechWorkload, checkpoints.WHISPER_LARGE),
    "whisper-large-v3-turbo": (SpeechWorkload, checkpoints.WHISPER_LARGE | {"decoder_layers": 4}),
    "whisper-tiny": (SpeechWorkload, checkpoints.WHISPER_TINY),
    "chatglm2-6b": (TextWorkload, checkpoints.CHATGLM2_6B),
    "llama-3.1-8b": (TextWorkload, checkpoints.LLAMA_8B),
    "smollm2-135m": (TextWorkload, checkpoints.SMOLLM_135M),
    "mamba-2.8b": (TextWorkload, checkpoints.MAMBA_2_8B),
    "mamba2-1.3b": (TextWorkload, checkpoints.MAMBA2_1_3B),
}


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def load(workload: Workload, repository: Path) -> Network:
    release_memory()
    return Network(engine_folder(repository, "model"), Device(workload.device))


def check(workload: Workload, repository: Path) -> Figures:
    network = load(workload, repository)
    formats = network.manifest.formats
    error = workload.logit_error(network, parity.round_weights(workload.make_peer(), network))
    assert error < parity.allowed_error(formats), f"the logits of {repository} are off by {error:.1%}"
    return {Measure("logit error", "%"): 100 * error}


def make_build(workload: Workload, checkpoint: str, repository: Path) -> Figures:
    """The repository is named by its options."""
    release_memory()
    start = perf_counter()
    build_model(checkpoints.recipe(checkpoint, repository.name, max_batch_size=workload.batch), "model", repository)
    return {Measure("build", "s"): perf_counter() - start}


def prepare(workload: Workload, repositories: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as checkpoint:
        workload.write_checkpoint(workload.make_peer(), Path(checkpoint))
        for repository in repositories:
            figures = make_build(workload, checkpoint, repository) | check(workload, repository)
            (repository / "checked.json").write_text(json.dumps(list(figures.items())), encoding="utf-8")


async def time_server(workload: Workload, url: str, manifest: Manifest) -> Figures:
    async with AsyncClient(url) as client:
        return await workload.time_ours(client, manifest)


def time_build(workload: Workload, repository: Path, bare: bool) -> Figures:
    figures = {Measure(*key): value for key, value in json.loads((repository / "checked.json").read_bytes())}
    if bare:
        figures |= profiling.time_bare(workload, load(workload, repository))
    release_memory()
    start, free = perf_counter(), Device(workload.device).free_bytes()
    with serving(repository) as server:
        figures[Measure("start-up", "s")] = perf_counter() - start
        figures |= asyncio.run(time_server(workload, server.grpc, Manifest.read(engine_folder(repository, "model"))))
        if workload.device == "cuda":  # nothing that the engine takes is given back, so this is its peak
            figures[Measure("memory", "GiB")] = (free - Device("cuda").free_bytes()) / 2**30
    return figures


def main(
    model: Annotated[str, Argument(help=", ".join(MODELS))],
    build: Annotated[
        list[str], Option(help="Keys of models.toml, such as quantize=fp8,kv_cache=int8. Repeat it to compare builds.")
    ] = ["executor=auto"],
    peer: Annotated[list[str], Option(help=f"{', '.join(peers.PEERS)}. Repeat it for several.")] = [],
    batch: Annotated[int | None, Option(help="Requests in flight under load. 256 on a GPU, else 8.")] = None,
    bare: Annotated[bool, Option(help="Also time and profile the engine with no server.")] = False,
    features: Annotated[bool, Option(help="Also time guides, beams, adapters=N and, with --bare, drafts.")] = False,
    brief: Annotated[bool, Option(help="Time only one request alone, and the load.")] = False,
    work: Annotated[Path | None, Option(help="Keep the checked builds here, and reuse them.")] = None,
    recording: Annotated[Path | None, Option(help="For Whisper, also time an hour of this speech, repeated.")] = None,
    timed: Annotated[bool, Option(help="Without it, only build and check.")] = True,
) -> None:
    """Print Tidehorn's figures beside its peers' and the hardware's floor."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, dtype = ("cuda", torch.float16) if has_gpu() else ("cpu", torch.float32)
    kind, geometry = MODELS[model]
    workload = kind(geometry, device, dtype, batch or (256 if device == "cuda" else 8), recording, features, brief)
    columns: dict[str, Figures] = {}

    def record(column: str, figures: Figures) -> None:
        columns[column] = figures
        print(f"{column}:", ", ".join(f"{value:,.1f} {unit}" for (_, unit), value in figures.items()), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        root = (work or Path(scratch)) / f"{model}-{workload.batch}"
        if missing := [root / options for options in build if not (root / options / "checked.json").exists()]:
            prepare(workload, missing)
        if not timed:
            return
        ceilings = Ceilings.measure(device, dtype)
        for options in build:
            record(options, time_build(workload, root / options, bare))
            folder = engine_folder(root / options, "model")
            page_size = Manifest.read(folder).limits.page_size
            record(f"floor for {options}", workload.floor(Program.read(folder), page_size, ceilings))
    for name in peer:
        release_memory()
        record(name, peers.PEERS[name](workload))

    machine = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU cores"
    print(f"\n{model}, {dtype}, {machine}: {ceilings}")
    print("| Work | Unit |", " | ".join(columns), "|")
    for measure in dict.fromkeys(measure for figures in columns.values() for measure in figures):
        cells = (f"{figures[measure]:,.1f}" if measure in figures else "" for figures in columns.values())
        print("|", " | ".join([*measure, *cells]), "|")


if __name__ == "__main__":
    typer.run(main)
