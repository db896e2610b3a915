"""Whisper on 30 s windows, with a fixed number of tokens for each."""

import asyncio
import io
import wave
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import av
import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks import checkpoints
from benchmarks.hardware import Ceilings, seconds
from benchmarks.parity import decode_with_logits, relative_error
from benchmarks.workload import Figures, Load, Measure, Workload, time_requests
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.manifest import Manifest
from tidehorn.network import Network
from tidehorn.program import Program
from tidehorn.speech import SAMPLE_RATE, WINDOW_SAMPLES, audio
from tidehorn.speech.audio import Samples
from tidehorn.speech.engine import SpeechEngine
from tidehorn.speech.job import Job
from tidehorn.speech.windows import Cutter
from tidehorn_client import AsyncClient

TOKENS, FRAMES = 64, 1500
LONERS = 7  # the first windows, which are sent one at a time
PROMPT = [50258, 50259, 50360, 50364]  # start, English, transcribe, no timestamps
ALONE = Measure(f"one window alone, {TOKENS} tokens", "ms")
LOADED = Measure(f"30 s windows, {TOKENS} tokens", "windows/s")


def wav_file(samples: Samples) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return content.getvalue()


def features(peer: Any, windows: list[Samples]) -> Tensor:
    extract = transformers.WhisperFeatureExtractor(peer.config.num_mel_bins)
    waves = [window / np.float32(32768) for window in windows]
    extracted = extract(waves, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=str(peer.device))
    return extracted.input_features.to(peer.device, peer.dtype)


def whisper_logit_error(
    engine: SpeechEngine, peer: Any, windows: list[Samples], prompts: list[list[int]], tokens: int
) -> float:
    """Decodes the windows together, and feeds a sample of the results to transformers."""

    async def decode() -> tuple[list[Sequence], list[Tensor]]:
        async with AsyncExitStack() as stack:
            sources = await asyncio.gather(
                *(stack.enter_async_context(engine.encoder.encoded(w, nullcontext())) for w in windows)
            )
            sequences = [Sequence(list(prompt), Sampling(tokens), source) for prompt, source in zip(prompts, sources)]
            return sequences, decode_with_logits(engine.decoder, sequences)

    errors = []
    for window, sequence, logits in list(zip(windows, *asyncio.run(decode())))[:: len(windows) // 8 + 1]:
        given = torch.tensor([sequence.tokens[:-1]], device=peer.device)
        with torch.inference_mode():
            expected = peer(features(peer, [window]), decoder_input_ids=given).logits[0, -tokens:]
        errors.append(relative_error(logits, expected))
    return float(np.max(errors))


def mp3_file(samples: Samples) -> bytes:
    """Without a header, so that copies can be joined."""
    content = io.BytesIO()
    with av.open(content, "w", "mp3", options={"write_xing": "0", "id3v2_version": "0"}) as file:
        stream: Any = file.add_stream("libmp3lame", rate=44100, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate = SAMPLE_RATE
        file.mux([*stream.encode(frame), *stream.encode()])
    return content.getvalue()


async def time_an_hour(client: AsyncClient, model: str, recording: Path) -> Figures:
    """The stages of preprocessing are timed again here, outside the server."""
    clip, cutter, figures = audio.from_file(recording.read_bytes()), Cutter(), Figures()
    copies = -(-3600 * SAMPLE_RATE // len(clip))
    for kind, content in ("WAV", wav_file(np.tile(clip, copies))), ("MP3", mp3_file(clip) * copies):
        marks = [perf_counter()]
        samples = audio.from_file(content)
        marks.append(perf_counter())
        windows = cutter.cut(samples, skip_silence=True)
        marks.append(perf_counter())
        for _ in range(5 if kind == "WAV" else 1):
            result = await client.transcribe(
                content, model, language="en", min_tokens=100, max_tokens=100, temperature=0
            )
            marks.append(perf_counter())
            assert [len(segment.tokens) for segment in result.segments] == [100] * len(windows)
        decoding, detecting, *wholes = np.diff(marks)
        stages = {
            "decoding": decoding,
            "voice detection": detecting,
            f"{len(windows)} windows, upload to text": median(wholes),
        }
        stages |= {"the slowest of five": max(wholes)} if kind == "WAV" else {}
        figures |= {Measure(f"an hour of {kind}: {stage}", "ms"): taken * 1e3 for stage, taken in stages.items()}
    return figures


class SpeechWorkload(Workload):
    loaded, rounds = LOADED, 5

    @cached_property
    def _noise(self) -> Samples:
        return np.random.default_rng(0).normal(0, 3000, 2 * WINDOW_SAMPLES).astype(np.int16)

    def _window(self, number: int) -> Samples:
        return self._noise[number * 101 :][:WINDOW_SAMPLES]

    def write_checkpoint(self, peer: Any, folder: Path) -> None:
        checkpoints.write_whisper(peer, folder)

    def logit_error(self, network: Network, peer: Any) -> float:
        engine = SpeechEngine(network)
        batches = [[self._window(n) for n in range(count)] for count in (1, network.capacity.seats)]
        return float(np.max([whisper_logit_error(engine, peer, batch, [PROMPT] * len(batch), 8) for batch in batches]))

    async def time_ours(self, client: AsyncClient, manifest: Manifest) -> Figures:
        model = manifest.name
        files = [wav_file(self._window(number)) for number in range(LONERS + self.rounds * self.batch)]

        async def send(number: int) -> None:
            result = await client.transcribe(
                files[number], model, language="en", min_tokens=TOKENS, max_tokens=TOKENS, skip_silence=False
            )
            assert result.duration == 30 and [len(segment.tokens) for segment in result.segments] == [TOKENS]

        alone = median([await time_requests(send, range(n, n + 1), 1) for n in range(LONERS)])
        figures = {ALONE: alone * 1e3, LOADED: await self._rate(send, self.rounds)}
        return figures | (await time_an_hour(client, model, self.recording) if self.recording else {})

    async def _rate(self, send: Callable[[int], Awaitable[None]], rounds: int) -> float:
        numbers = range(LONERS, LONERS + rounds * self.batch)
        return len(numbers) / await time_requests(send, numbers, self.batch * 5 // 4, stagger=0.003)

    def bare_load(self, network: Network) -> tuple[Load, Figures]:
        engine = SpeechEngine(network)
        tokens = {"min_tokens": TOKENS, "max_tokens": TOKENS, "skip_silence": False}
        job = Job.model_validate(
            {"length": WINDOW_SAMPLES, "windows": [(0, WINDOW_SAMPLES)], "language": "en"} | tokens
        )

        async def send(number: int) -> None:
            [segment] = (await engine.transcribe(self._window(number), job)).segments
            assert len(segment.tokens) == TOKENS

        return partial(self._rate, send), {}

    def time_transformers(self, compiled: bool) -> Figures:
        """Its features are ready on the device, and it is called with no server in between."""
        peer = self.make_peer()

        def time_batch(count: int) -> float:
            inputs = features(peer, [self._window(n) for n in range(count)])

            def generate() -> None:
                # Whisper's own `generate` would decode again from any timestamp that random weights come up with.
                tokens = transformers.GenerationMixin.generate(
                    peer,
                    inputs,
                    decoder_input_ids=torch.tensor([PROMPT] * count, device=self.device),
                    min_new_tokens=TOKENS,
                    max_new_tokens=TOKENS,
                    cache_implementation="static" if compiled else None,  # a static cache makes it compile its steps
                )
                assert tokens.shape == (count, len(PROMPT) + TOKENS)

            return seconds(generate, repeats=1)

        counts = [self.batch // 2] if compiled else [self.batch // 2, self.batch]  # each size compiles anew
        return {ALONE: time_batch(1) * 1e3, LOADED: max(count / time_batch(count) for count in counts)}

    def floor(self, program: Program, page_size: int, ceilings: Ceilings) -> Figures:
        attention = 4 * FRAMES**2 * self.geometry["d_model"] * self.geometry["encoder_layers"] / ceilings.arithmetic
        caches = ceilings.state(program, "sources") + ceilings.state(program, "pages") * TOKENS / 2 / page_size

        def window(batch: int) -> float:
            step = caches + ceilings.products(program, ["decode", "head"], batch) / batch
            return ceilings.products(program, ["encode"], FRAMES) + attention + TOKENS * step

        return {ALONE: window(1) * 1e3, LOADED: 1 / window(self.batch)}
