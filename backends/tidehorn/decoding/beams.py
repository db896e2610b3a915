"""Beam search. Each step of a beam is a sequence that branches from its parent's state, in the shared batch."""

from collections.abc import Iterator
from dataclasses import replace
from heapq import merge
from math import isfinite
from operator import itemgetter
from typing import NamedTuple

from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sequence
from tidehorn.device import Download
from tidehorn.errors import RequestError


class Hypothesis(NamedTuple):
    output: list[int]
    log_probs: list[float]
    finish_reason: str
    score: float
    logits: dict[int, Download]


def _options(beam: Sequence) -> Iterator[tuple[float, Sequence, int, float]]:
    total, numbers = sum(beam.log_probs), iter(beam.candidates)
    return ((total + p, beam, int(token), p) for token, p in zip(numbers, numbers) if isfinite(p))


async def beam_search(decoder: Decoder, root: Sequence, width: int, length_penalty: float = 1) -> list[Hypothesis]:
    """The best `width` endings of `root`, best first. Scores are log-probability / length ** penalty."""
    if width > decoder.max_beam_width:
        raise RequestError(f"the beam width is {width}, and this model's limit is {decoder.max_beam_width}")
    sampling = replace(root.sampling, branching=True)
    finished: list[Hypothesis] = []
    parents, beams = list[Sequence](), [replace(root, sampling=sampling)]
    async with decoder.reserved(width):
        try:
            for length in range(1, sampling.max_tokens + 1):
                await decoder.generate(*beams)
                options = merge(*map(_options, beams), key=itemgetter(0), reverse=True)
                scale, parents, beams = length**length_penalty, beams, []
                for rank, (total, parent, token, log_prob) in enumerate(options):
                    if len(beams) == width or (rank >= width and length == sampling.max_tokens):
                        break
                    stops = token in sampling.end_tokens
                    if not stops and length < sampling.max_tokens:
                        beams.append(parent.branch([token], log_prob))
                    elif rank < width:
                        output, log_probs = [*parent.output, token], [*parent.log_probs, log_prob]
                        reason = "stop" if stops else "length"
                        finished.append(Hypothesis(output, log_probs, reason, total / scale, parent.logits))
                finished = sorted(finished, key=lambda hypothesis: -hypothesis.score)[:width]
                if not beams or (len(finished) == width and sum(beams[0].log_probs) / scale <= finished[-1].score):
                    break
                decoder.scheduler.release(parent for parent in parents if not parent.children)
        finally:
            decoder.scheduler.release(parents + beams)
    return finished
