"""Times an engine with no server, and says which kernels its time goes into."""

import asyncio
from collections import Counter
from collections.abc import Callable
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workload import Figures, Measure, Workload
from tidehorn.network import Network


def kernel_times(work: Callable[[], object]) -> tuple[Counter[str], float]:
    """Nanoseconds for each kernel, and in all. One that starts early and waits counts from the end of the last."""
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        start = perf_counter()
        work()
        torch.cuda.synchronize()
        whole = perf_counter() - start
    assert run.profiler and run.profiler.kineto_results
    events = (each for each in run.profiler.kineto_results.events() if each.device_type().name == "CUDA")
    nanoseconds, reached = Counter[str](), 0
    for end, begin, name in sorted((each.end_ns(), each.start_ns(), each.name()) for each in events):
        nanoseconds[name] += end - max(begin, reached)
        reached = end
    return nanoseconds, whole * 1e9


def _tensorrt_kernels(network: Network) -> set[str]:
    names = set[str]()
    for (key, kind), executor in network.executors.items():
        if kind == "tensorrt":
            block, sizes = network.program.blocks[key], network.manifest.executors[key]
            run = executor.bind([spec.random(device="cuda") for spec in block.weights.values()])
            inputs = [
                [spec.random(size, device="cuda") for spec in block.inputs.values()]
                for size in sizes
                if sizes[size] == kind
            ]
            names.update(kernel_times(lambda: [run(*each) for each in inputs])[0])  # noqa: B023
    return names


def time_bare(workload: Workload, network: Network) -> Figures:
    load, figures = workload.bare_load(network)
    with asyncio.Runner() as loop:
        figures[Measure("under load, with no server", workload.loaded.unit)] = loop.run(load(workload.rounds))
        if network.device.cuda:
            kernels, whole = kernel_times(lambda: loop.run(load(1)))
            for name, taken in [*kernels.most_common(14), ("idle", whole - kernels.total())]:
                print(f"{taken / whole:6.1%} {name:.100}")
            share = sum(kernels[name] for name in _tensorrt_kernels(network)) / kernels.total()
            figures[Measure("TensorRT's share of the GPU's time", "%")] = 100 * share
    return figures
