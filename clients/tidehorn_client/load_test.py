"""Loads a model with NVIDIA's perf_analyzer, at one concurrency after another."""

import base64
import csv
import json
import random
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from tidehorn_client.client import Client, kind_of
from tidehorn_client.errors import ServerError

PROMPTS = 5000  # enough that few find their start already computed


class Point(NamedTuple):
    concurrency: int
    requests_per_second: float
    median_ms: float
    p99_ms: float
    first_piece_ms: float | None  # the median, for streams


def speech_inputs(recording: bytes) -> list[dict[str, Any]]:
    return [{"AUDIO": {"b64": base64.b64encode(len(recording).to_bytes(4, "little") + recording).decode()}}]


def text_inputs(words: int, tokens: int) -> list[dict[str, Any]]:
    """Passages of Python's manual. With no end token, each request writes all of its tokens."""
    prose, dice = " ".join(topics.values()).split(), random.Random(0)
    starts = (dice.randrange(len(prose)) for _ in range(PROMPTS))
    prompts = (" ".join(prose[(start + index) % len(prose)] for index in range(words)) for start in starts)
    return [{"text_input": [prompt], "max_tokens": [tokens], "end_id": [-1], "stream": [True]} for prompt in prompts]


def _first_piece_ms(profile: Path) -> float:
    [run] = json.loads(profile.read_bytes().decode(errors="replace"), strict=False)["experiments"]
    return float(np.median([each["response_timestamps"][0] - each["timestamp"] for each in run["requests"]])) / 1e6


def measure(
    model: str, url: str, inputs: list[dict[str, Any]], streams: bool, levels: list[int], rounds: int, folder: Path
) -> Iterator[Point]:
    """Leaves in `folder` the inputs, and each run's command, messages and report."""
    folder.mkdir(parents=True, exist_ok=True)
    for level in levels:
        random.shuffle(inputs)
        (folder / "inputs.json").write_text(json.dumps({"data": inputs}), encoding="utf-8")
        report, log, profile = (folder / f"{level}.{kind}" for kind in ("csv", "log", "json"))
        for earlier in report, profile:  # perf_analyzer refuses to replace a profile
            earlier.unlink(missing_ok=True)
        command = ["perf_analyzer", "-m", model, "-u", url, "-i", "grpc", "--async", "--concurrency-range", str(level)]
        command += ["--input-data", str(folder / "inputs.json"), "-f", str(report)]
        # It averages three windows. They need not agree, or a slow model would never finish.
        command += ["--measurement-mode", "count_windows", "--stability-percentage", "999"]
        command += ["--measurement-request-count", str(max(2, rounds * level))]
        command += ["--streaming", "--profile-export-file", str(profile)] * streams
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
        )
        log.write_text(f"{shlex.join(command)}\n{result.stdout}", encoding="utf-8")
        if result.returncode or not report.exists():
            raise ServerError(f"perf_analyzer failed. See {log}:\n{result.stdout[-500:]}")
        [row] = csv.DictReader(report.read_text(encoding="utf-8").splitlines())
        latencies = (float(row[f"p{share} latency"]) / 1000 for share in (50, 99))
        first = _first_piece_ms(profile) if streams else None
        yield Point(level, float(row["Inferences/Second"]), next(latencies), next(latencies), first)


def tabulate(
    model: str, url: str, clip: bytes, words: int, tokens: int, levels: list[int], rounds: int, folder: Path
) -> list[Point]:
    """Prints a row as each level is measured. A speech model gets the `clip`, and a text model prompts."""
    with Client(url) as client:
        configs = client.configs()
    if model not in configs:
        raise ServerError(f"The server has no model {model}. It has {', '.join(configs) or 'none'}.")
    text = kind_of(configs[model]) == "text"
    streams = configs[model].get("model_transaction_policy", {}).get("decoupled", False)
    names = ["concurrency", "requests/s", "median ms", "p99 ms", *["first piece ms"] * streams, *["tokens/s"] * text]
    print(*(f"{name:>15}" for name in names))
    inputs, points = text_inputs(words, tokens) if text else speech_inputs(clip), []
    for point in measure(model, url, inputs, streams, levels, rounds, folder):
        points.append(point)
        figures = [*point[1 : 4 + streams], *[point.requests_per_second * tokens] * text]
        print(f"{point.concurrency:>15}", *(f"{figure:15.1f}" for figure in figures), flush=True)
    return points


def plot(points: list[Point], model: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes, rates = figure.subplots(), [point.requests_per_second for point in points]
    axes.plot(rates, [point.median_ms for point in points], "o-", label="median")
    axes.plot(rates, [point.p99_ms for point in points], "o--", label="99th percentile")
    for point in points:
        axes.annotate(f" {point.concurrency}", (point.requests_per_second, point.median_ms), va="top")
    axes.set(title=f"{model}, by concurrency", xlabel="requests a second", ylabel="latency, ms", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(path)
