"""Decodes one encoded window, again at higher temperatures while the result loops or scores badly."""

import zlib
from dataclasses import dataclass, replace
from math import exp

import torch

from tidehorn.decoding.beams import beam_search
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.rules import Masks, MinTokens
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.errors import RequestError
from tidehorn.network import Network
from tidehorn.speech.job import Job
from tidehorn.speech.timestamps import Timestamps
from tidehorn.speech.vocabulary import Vocabulary

LANGUAGE, FIRST_TEXT, TEXT, TIMED_TEXT = range(4)  # what each mask allows
# The Whisper paper's.
TEMPERATURES = 0, 0.2, 0.4, 0.6, 0.8, 1
MOST_COMPRESSION, LEAST_LOG_PROB, MOST_NO_SPEECH = 2.4, -1, 0.6


@dataclass(frozen=True)
class Attempt:
    output: list[int]  # without the end token
    log_prob: float = 0  # for each token
    temperature: float = 0
    loops: bool = False
    ran_out: bool = False


class WindowDecoder:
    def __init__(self, network: Network, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        banned = torch.ones(4, network.manifest.vocab_size, dtype=torch.bool)
        banned[LANGUAGE, list(vocabulary.languages.values())] = False
        banned[FIRST_TEXT:, : vocabulary.end + 1] = banned[TIMED_TEXT, vocabulary.time_zero :] = False
        banned[FIRST_TEXT:, vocabulary.speech.suppress_tokens] = True
        banned[FIRST_TEXT, vocabulary.speech.begin_suppress_tokens] = True
        rules = Masks(banned.to(network.device.torch)), MinTokens(), Timestamps(vocabulary.end, vocabulary.time_zero)
        self.decoder = Decoder(network, list(rules))
        self.max_context = self.decoder.max_length // 2 - 1  # Whisper was trained with no more

    async def detect_language(self, source: int, adapter: int) -> str:
        sequence = Sequence([self.vocabulary.start], Sampling(1, masks=(LANGUAGE, LANGUAGE), adapter=adapter), source)
        await self.decoder.generate(sequence)
        return list(self.vocabulary.languages)[sequence.output[0] - self.vocabulary.start - 1]

    async def _has_no_speech(self, source: int, adapter: int) -> bool:
        sequence = Sequence([self.vocabulary.start], Sampling(1, branching=True, adapter=adapter), source)
        try:
            await self.decoder.generate(sequence)
        finally:
            self.decoder.scheduler.release([sequence])
        token, log_prob = sequence.candidates[:2]
        return token == self.vocabulary.no_speech and exp(log_prob) > MOST_NO_SPEECH

    def _prompt(self, job: Job) -> list[int]:
        vocabulary = self.vocabulary
        prompt = [*vocabulary.start_tokens(job, timed=job.timestamps != "none"), *job.opening]
        limit = self.decoder.max_prompt_length
        if len(prompt) > limit:
            raise RequestError(f"TEXT_PREFIX has {len(prompt)} tokens after its context, and the limit is {limit}")
        kept = min(len(job.context), limit - len(prompt) - 1, self.max_context)  # the latest text matters most
        return [vocabulary.previous, *job.context[-kept:], *prompt] if kept > 0 else prompt

    async def decode(self, job: Job, source: int, adapter: int) -> Attempt:
        prompt, timed = self._prompt(job), job.timestamps != "none"
        room = self.decoder.max_length - len(prompt)
        most = min(room, job.max_tokens or room)
        if job.min_tokens > most:
            raise RequestError(f"MIN_TOKENS is {job.min_tokens}, but only {most} fit")
        masks = (TIMED_TEXT, TIMED_TEXT) if timed else (TEXT if job.opening else FIRST_TEXT, TEXT)
        sampling = Sampling(
            most, job.min_tokens, (self.vocabulary.end,), masks=masks, timestamps=timed, adapter=adapter
        )
        # Text that is forced to go on is bound to score badly, so trying again would not help it.
        given = 0 if job.temperature is None and job.min_tokens else job.temperature
        attempts = []
        for seed, temperature in enumerate(TEMPERATURES if given is None else [given]):
            sequence = Sequence(list(prompt), replace(sampling, temperature=temperature, seed=seed), source)
            attempts.append(attempt := await self._attempt(sequence, 1 if temperature else job.beam_width))
            unsure = attempt.log_prob < LEAST_LOG_PROB
            if unsure and not seed and job.skip_silence and await self._has_no_speech(source, adapter):
                return Attempt([])
            if not (unsure or attempt.loops):
                break
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.log_prob))

    async def _attempt(self, sequence: Sequence, beams: int) -> Attempt:
        if beams > 1:
            output, log_probs, reason, *_ = (await beam_search(self.decoder, sequence, beams))[0]
        else:
            await self.decoder.generate(sequence)
            output, log_probs, reason = sequence.output, sequence.log_probs, sequence.finish_reason
        text = self.vocabulary.decode(output).encode()
        return Attempt(
            [token for token in output if token != self.vocabulary.end],
            sum(log_probs) / len(log_probs),
            sequence.sampling.temperature,
            loops=len(text) > MOST_COMPRESSION * len(zlib.compress(text)),
            ran_out=reason == "length",
        )
