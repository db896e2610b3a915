# ruff: noqa: B006
"""What each format costs a real model: word errors and speed for Whisper, and perplexity for text.

python -m benchmarks.accuracy openai/whisper-base --speech FOLDER --build quantize=int8 --faster-whisper
"""

import asyncio
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from typing import Annotated, Any

import jiwer
import numpy as np
import torch
import transformers
import typer
from torch import Tensor
from typer import Argument, Option

from benchmarks.checkpoints import recipe
from benchmarks.workload import time_requests
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.device import Device
from tidehorn.manifest import Manifest, engine_folder
from tidehorn.network import Network
from tidehorn.speech import SAMPLE_RATE, audio
from tidehorn.text.vocabulary import Vocabulary
from tidehorn_build.build import build as build_model
from tidehorn_build.checkpoint import locate
from tidehorn_build.server import serving
from tidehorn_client import AsyncClient

CLIENTS, PASSAGE = 16, 512


def passages(folder: Path, count: int) -> list[list[int]]:
    """Spread evenly through Python's own manual, which is prose that every machine has."""
    words, vocabulary = " ".join(sorted(set(topics.values()))).split(), Vocabulary.open(folder)
    starts = np.linspace(0, len(words) - PASSAGE, count, dtype=int)
    return [vocabulary.prompt(" ".join(words[start : start + PASSAGE]))[:PASSAGE] for start in starts]


def losses(folder: Path, texts: list[list[int]]) -> Tensor:
    """Of each token after a text's first."""
    decoder, parts = Decoder(Network(folder, Device(Manifest.read(folder).device)), []), []
    for tokens in texts:
        sequence = Sequence(list(tokens), Sampling(1, context_logits=True))
        asyncio.run(decoder.generate(sequence))
        logits = torch.cat([run.wait() for run in sequence.logits.values()])[:-1].float()
        parts.append(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none"))
    return torch.cat(parts)


def perplexity(folder: Path, texts: list[list[int]]) -> float:
    return float(losses(folder, texts).mean().exp())


def word_error_rate(source: Path, truths: list[str], texts: list[str]) -> float:
    """In percent, after Whisper's English normaliser."""
    normalize = transformers.WhisperTokenizer.from_pretrained(source).normalize
    return 100 * jiwer.wer(list(map(normalize, truths)), list(map(normalize, texts)))


async def transcribe(
    url: str, paths: list[Path], clients: int = CLIENTS, temperature: float | None = 0
) -> tuple[list[str], float]:
    """English texts, and the seconds that they took."""
    texts = [""] * len(paths)
    async with AsyncClient(url) as client:

        async def send(index: int) -> None:
            texts[index] = (await client.transcribe(paths[index], language="en", temperature=temperature)).text

        return texts, await time_requests(send, range(len(paths)), clients)


def _faster_whisper(source: Path, paths: list[Path], folder: Path) -> dict[str, tuple[list[str], float]]:
    """In INT8: clip by clip, and as a batch of clips. Its audio is decoded beforehand."""
    import ctranslate2
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    ctranslate2.converters.TransformersConverter(str(source), copy_files=["tokenizer.json"]).convert(str(folder))
    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=torch.get_num_threads())
    waves = [audio.from_file(path.read_bytes()) / np.float32(32768) for path in paths]
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    marks = [perf_counter()]
    texts = ["".join(part.text for part in model.transcribe(wave, **options)[0]) for wave in waves]
    marks.append(perf_counter())
    joined = np.concatenate([np.pad(wave, (0, 30 * SAMPLE_RATE - len(wave))) for wave in waves])
    clips = [{"start": 30 * index, "end": 30 * index + len(wave) / SAMPLE_RATE} for index, wave in enumerate(waves)]
    batched = [""] * len(paths)
    for part in BatchedInferencePipeline(model).transcribe(
        joined, clip_timestamps=clips, batch_size=CLIENTS, **options
    )[0]:
        batched[int(part.start + 0.01) // 30] += part.text
    return {
        "faster-whisper": (texts, marks[1] - marks[0]),
        "faster-whisper, batched": (batched, perf_counter() - marks[1]),
    }


def main(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    build: Annotated[list[str], Option(help="As for the speed benchmark.")] = ["executor=auto"],
    speech: Annotated[Path | None, Option(help="For Whisper, the folder of real speech.")] = None,
    count: Annotated[int | None, Option(help="How many clips or passages. By default all clips, or 64.")] = None,
    faster_whisper: bool = False,
) -> None:
    source, clips = locate(model, Path()), list[dict[str, Any]]()
    if speech:
        listed = map(json.loads, (speech / "manifest.jsonl").read_bytes().splitlines())
        clips = [clip for clip in listed if clip["audio"].startswith("librispeech/") and clip["seconds"] <= 30]
        clips = sorted(clips, key=lambda clip: -clip["seconds"])[:count]  # the longest, which have the most words
    paths = [Path(speech or "", clip["audio"]) for clip in clips]

    def report(name: str, texts: list[str], seconds: float) -> None:
        rate = word_error_rate(source, [clip["text"] for clip in clips], texts)
        print(f"{name}: WER {rate:.2f}%, {sum(clip['seconds'] for clip in clips) / seconds:.1f}x real time", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        for options in build:
            build_model(recipe(str(source), options), "model", repository := Path(scratch, "built"))
            if speech:
                with serving(repository) as server:
                    report(options, *asyncio.run(transcribe(server.grpc, paths)))
            else:
                folder = engine_folder(repository, "model")
                print(f"{options}: perplexity {perplexity(folder, passages(folder, count or 64)):.3f}", flush=True)
        for name, result in (_faster_whisper(source, paths, Path(scratch, "peer")) if faster_whisper else {}).items():
            report(name, *result)


if __name__ == "__main__":
    typer.run(main)
