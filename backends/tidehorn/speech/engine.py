"""Transcribes recordings with a loaded Whisper model."""

import asyncio
from collections.abc import Callable

import numpy as np

from tidehorn.errors import RequestError
from tidehorn.network import Network
from tidehorn.speech import SAMPLE_RATE, WINDOW_SAMPLES, timestamps
from tidehorn.speech.alignment import Aligner
from tidehorn.speech.audio import Samples
from tidehorn.speech.encoder import Encoder
from tidehorn.speech.job import Job, Segment, Transcript, Word
from tidehorn.speech.vocabulary import Vocabulary
from tidehorn.speech.window_decoder import WindowDecoder
from tidehorn.tally import Tally

SHORTEST_REST = SAMPLE_RATE // 2  # less than this, left after a window's last segment, is not worth decoding
TRUSTED_TEMPERATURE = 0.5  # text that needed more is not used as context, where it would spread its errors


class SpeechEngine:
    def __init__(self, network: Network) -> None:
        self.manifest, self.vocabulary = network.manifest, Vocabulary(network.folder)
        self.encoder, self.tally = Encoder(network), Tally()
        self.windows = WindowDecoder(network, self.vocabulary)
        self.decoder = self.windows.decoder
        self.aligner = Aligner(network, self.decoder, self.vocabulary)

    async def transcribe(
        self, samples: Samples, job: Job, emit: Callable[[Transcript], None] | None = None
    ) -> Transcript:
        """An `emit` gets the segments of each window but the last, in order, and the result then lacks those."""
        if not all(0 < end - start <= WINDOW_SAMPLES and end <= len(samples) for start, end in job.windows):
            raise RequestError("the job's windows must lie within its samples, and last at most 30 seconds")
        if any(token >= self.vocabulary.end for token in job.context + job.opening):
            raise RequestError("the job's context and opening must be text tokens")
        transcript = await _Recording(self, samples, job).transcribe(emit)
        self.tally.counts["audio_seconds"] += transcript.duration
        return transcript


def _quietest(samples: Samples) -> int:
    """The middle of the quietest tenth of a second in the middle half."""
    span, quarter = SAMPLE_RATE // 10, len(samples) // 4
    energy = np.cumsum(np.square(samples[quarter:-quarter], dtype=np.float64))
    return quarter + int((energy[span:] - energy[:-span]).argmin()) + span // 2


class _Recording:
    def __init__(self, engine: SpeechEngine, samples: Samples, job: Job) -> None:
        self.engine, self.samples, self.job = engine, samples, job
        vocabulary, self.adapter = engine.vocabulary, engine.manifest.adapter(job.lora_name)
        known = job.language or (None if vocabulary.speech.multilingual else "en")
        self.language = known and vocabulary.language_code(known)
        self.heard: list[int] = []  # the text so far, when decoding in sequence
        self._language_known = asyncio.Event()
        # A recording has only a few windows in the encoder's queue, so other requests get their turns between them.
        self._turns = asyncio.Semaphore(2 * engine.encoder.batch)

    async def transcribe(self, emit: Callable[[Transcript], None] | None) -> Transcript:
        windows = self.job.windows
        segments: list[Segment] = []
        continued = False

        def transcript() -> Transcript:
            duration = self.job.length / SAMPLE_RATE
            return Transcript(language=self.language or "", duration=duration, segments=segments, continued=continued)

        async with asyncio.TaskGroup() as group:
            tasks = [] if self.job.sequential else [group.create_task(self._window(*span)) for span in windows]
            for index, span in enumerate(windows):
                if emit and segments:
                    emit(transcript())
                    segments, continued = [], True
                segments += await (tasks[index] if tasks else self._window(*span))
        return transcript()

    async def _window(self, start: int, end: int) -> list[Segment]:
        """Its segments, and then those of whatever part of it the decoder did not reach."""
        engine, first = self.engine, start == self.job.windows[0][0]
        if not (first or self.language):
            await self._language_known.wait()
        async with engine.encoder.encoded(self.samples[start:end], self._turns, self.adapter) as source:
            if not self.language:
                self.language = await engine.windows.detect_language(source, self.adapter)
                self._language_known.set()
            own = {
                "language": self.language,
                "context": self.job.context + self.heard,
                "opening": self.job.opening * first,
            }
            segments, rest = await self._decode(self.job.model_copy(update=own), source, start, end)
        for segment in segments:
            engine.tally.counts["output_tokens"] += len(segment.tokens)
            timed: list[Segment | Word] = [segment, *segment.words]
            for part in timed:
                part.start, part.end = (round(time + start / SAMPLE_RATE, 3) for time in (part.start, part.end))
            if self.job.sequential:
                room = engine.windows.max_context - len(self.job.context)  # the prompt is not pushed out
                trusted = segment.temperature <= TRUSTED_TEMPERATURE and room > 0
                self.heard = (self.heard + segment.tokens)[-room:] if trusted else []
        for span in rest:
            segments += await self._window(*span)
        return segments

    async def _decode(self, job: Job, source: int, start: int, end: int) -> tuple[list[Segment], list[tuple[int, int]]]:
        engine, seconds = self.engine, (end - start) / SAMPLE_RATE
        attempt = await engine.windows.decode(job, source, self.adapter)
        marked, rest = timestamps.split(attempt.output, engine.vocabulary.time_zero), []
        # It stopped short if it had no more room, or if it marked where a segment starts and left that for later.
        short = attempt.ran_out or (marked and not marked[-1].tokens)
        if short and not (job.max_tokens or attempt.loops):
            closed = [each for each in marked if each.end is not None]
            resume = start + int((closed[-1].end or 0) * SAMPLE_RATE) if closed else start
            if start + SHORTEST_REST < resume < end - SHORTEST_REST:
                marked, rest = closed, [(resume, end)]
            elif attempt.ran_out and not closed and end - start > 4 * SHORTEST_REST:
                middle = start + _quietest(self.samples[start:end])
                return [], [(start, middle), (middle, end)]
        segments = [
            Segment(
                start=min(each.start, seconds),
                end=min(each.end or seconds, seconds),
                tokens=each.tokens,
                temperature=attempt.temperature,
                avg_logprob=attempt.log_prob,
            )
            for each in marked
            if each.tokens
        ]
        if segments and job.timestamps == "word":
            spoken = (rest[0][0] - start) / SAMPLE_RATE if rest else seconds
            prompt = engine.vocabulary.start_tokens(job, timed=False)
            await engine.aligner.add_words(segments, prompt, source, self.adapter, spoken, job.language or "")
        return segments, rest
