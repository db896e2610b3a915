"""Speculative decoding: one step checks a tree of drafts, each path of it a branch of the sequence.

A draft is right where it equals the token that the model chooses there. A draw depends only on the seed, the place and
the logits, so the output is what it would have been without drafts, whether greedy or sampled.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from math import isfinite

from tidehorn.decoding.decoder import STUCK, Decoder
from tidehorn.decoding.sequence import Sequence
from tidehorn.errors import TidehornError

Drafter = Callable[[int], Awaitable[list[list[int]]]]  # guesses of up to that many next tokens, the best first


def _leaves(drafts: list[list[int]]) -> list[list[int]]:
    """Those that are not the start of another."""
    distinct = dict.fromkeys(map(tuple, drafts))
    return [list(one) for one in distinct if one and not any(other != one == other[: len(one)] for other in distinct)]


def _right(path: Sequence) -> int:
    """How many of its drafted tokens the model agrees with."""
    start = len(path.tokens) - path.drafted
    return next((n for n in range(path.drafted) if path.picks[start + n][0] != path.tokens[start + n]), path.drafted)


async def speculate(
    decoder: Decoder, sequence: Sequence, draft: Drafter, most: int, counts: defaultdict[str, float]
) -> None:
    """Does to `sequence` what `decoder.generate` would. `counts` gains the drafted and the accepted tokens."""
    scheduler = decoder.scheduler
    # Each choice takes a row of the head, and a recurrent model needs a second seat.
    seats = min(1 + decoder.recurrent, scheduler.seats.size)
    most = min(most, scheduler.max_choices - 1) if seats > decoder.recurrent else 0
    sampling = replace(sequence.sampling, branching=True, ranked=False)
    parents: list[Sequence] = []
    paths = [Sequence(list(sequence.tokens), sampling, tap=sequence.tap, guide=sequence.guide)]
    async with decoder.reserved(seats):
        try:
            while True:
                await decoder.generate(*paths)
                best, start = max(paths, key=_right), len(sequence.tokens)
                right = _right(best)
                counts["drafted_tokens"] += best.drafted
                counts["accepted_tokens"] += right
                sequence.logits = best.logits
                for token, log_prob in map(best.picks.__getitem__, range(start, start + right + 1)):
                    if not isfinite(log_prob):
                        raise TidehornError(STUCK)
                    sequence.finish_reason = sequence.add(token, log_prob)
                    if sequence.listener and sequence.listener(sequence):
                        sequence.finish_reason = sequence.finish_reason or "stop"
                    if sequence.finish_reason:
                        return

                # Pages can be cut short. A recurrent state rolls back to the path that took no draft.
                parent = paths[0] if decoder.recurrent and right < best.drafted else best
                scheduler.release(path for path in paths if path is not parent)
                scheduler.truncate(parent, start + right)
                parents, parent.logits = [parent], best.logits
                room = min(most, sequence.final_length - len(sequence.tokens) - 1)
                drafts = _leaves(await draft(room)) if room else []
                spare = 0 if scheduler.waiting else scheduler.seats.available // 2
                drafts = [[]] * (decoder.recurrent or not drafts) + drafts[: 1 + spare]
                news = sequence.tokens[len(parent.tokens) :]
                paths = [parent.branch(news + one, drafted=len(one)) for one in drafts]
        finally:
            scheduler.release(parents + paths)
