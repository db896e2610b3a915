"""Finds, by timing them, which GPU executor runs each block fastest at each bucket."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from tidehorn.device import Device
from tidehorn.executors import Run, onnx_path, open_executor
from tidehorn.manifest import ExecutorName, Manifest
from tidehorn.program import Block, Program

# A plan must win by this factor, an allowance for what is not timed: the kernels around it cannot start early.
CANDIDATES: dict[ExecutorName, float] = {"tensorrt": 1.08, "torch": 1}
COLD_BYTES = 192 << 20  # in a real step a layer's weights are not in the GPU's cache, so this many are gone through
MOST_COPIES, REPLAYS = 16, 7


def _milliseconds(device: Device, layers: list[Run], inputs: list[Tensor]) -> float:
    def work() -> None:
        for run in layers:
            run(*inputs)

    graph = device.capture(work)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in zip(marks, marks[1:]))  # noqa: RUF007


def _weight_copies(block: Block) -> list[list[Tensor]]:
    size = sum(spec.empty(device="meta").nbytes for spec in block.weights.values())
    copies = min(MOST_COPIES, 1 + COLD_BYTES // size)
    return [[spec.random(device="cuda") for spec in block.weights.values()] for _ in range(copies)]


def choose_executors(program: Program, manifest: Manifest, folder: Path) -> None:
    """Rewrites `manifest.executors`."""
    with ThreadPoolExecutor() as threads:
        opening = {
            (key, name): threads.submit(
                open_executor,
                name,
                program.blocks[key],
                onnx_path(folder, key),
                dict.fromkeys(sizes, name),
                Device("cuda"),
            )
            for key, sizes in manifest.executors.items()
            for name in CANDIDATES
        }
    for key, by_size in manifest.executors.items():
        copies = _weight_copies(program.blocks[key])
        layers = {name: list(map(opening.pop((key, name)).result().bind, copies)) for name in CANDIDATES}
        for size in by_size:
            inputs = [spec.random(size, device="cuda") for spec in program.blocks[key].inputs.values()]
            by_size[size] = min(
                CANDIDATES, key=lambda name: CANDIDATES[name] * _milliseconds(Device("cuda"), layers[name], inputs)
            )
        torch.cuda.empty_cache()
