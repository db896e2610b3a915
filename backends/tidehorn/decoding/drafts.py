"""Where drafts come from: a request's own guesses, the text so far, or a small model."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.decoding.speculation import Drafter

SHORTEST, LONGEST, MOST_DRAFTS = 2, 4, 3  # n-grams, and the paths of a tree


class Repeats:
    """Guesses that the last few tokens go on as they did before, or as they do in one of the `given` outputs."""

    def __init__(self, sequence: Sequence, given: list[list[int]]) -> None:
        self.sequence, self.given, self.indexed = sequence, given, 0
        self.places: dict[tuple[int, ...], list[tuple[list[int], int]]] = defaultdict(list)
        for tokens in given:
            self._index(tokens, 0)

    def _index(self, tokens: list[int], start: int) -> None:
        for end in range(max(start, SHORTEST), len(tokens)):
            self.places[tuple(tokens[end - SHORTEST : end])].append((tokens, end))

    async def __call__(self, count: int) -> list[list[int]]:
        tokens, output = self.sequence.tokens, self.sequence.output
        self._index(tokens, self.indexed)
        self.indexed = len(tokens)
        found = self.places.get(tuple(tokens[-SHORTEST:]), [])[:-33:-1]
        found.sort(key=lambda place: place[0][max(0, place[1] - LONGEST) : place[1]] != tokens[-LONGEST:])
        unbroken = [(one, len(output)) for one in self.given if one[: len(output)] == output and one != output]
        drafts = (source[end : end + count] for source, end in unbroken or found[:MOST_DRAFTS])
        return [draft for draft in drafts if min(draft) >= 0]


@asynccontextmanager
async def model_drafts(decoder: Decoder, sequence: Sequence) -> AsyncIterator[Drafter]:
    """The small model draws with the same noise as the large one, so they agree wherever their logits nearly do."""
    plain = {field: getattr(Sampling(0), field) for field in ("adapter", "salt", "context_logits", "generation_logits")}
    sampling, held = replace(sequence.sampling, branching=True, ranked=False, **plain), list[Sequence]()

    async def draft(count: int) -> list[list[int]]:
        tokens = [max(token, 0) for token in sequence.tokens]
        if len(tokens) + count >= decoder.max_length:
            return []
        # This one has the state of the accepted tokens, and a branch of it runs ahead.
        if held:
            held[:] = [held[-1], held[-1].branch(tokens[len(held[-1].tokens) :])]
        else:
            held.append(Sequence(tokens, sampling, log_probs=list(sequence.log_probs)))
        await decoder.generate(known := held[-1])
        ahead = [known.picks[len(tokens)][0]]
        if count > 1 and decoder.scheduler.seats.size > 1:
            runner = known.branch(ahead, branching=False, max_tokens=count - 1)
            known.children += 1  # so that the branch copies its seat, and does not take it over
            await decoder.generate(runner)
            ahead, known.children = runner.tokens[len(tokens) :], 0
        return [ahead]

    async with decoder.reserved(min(2, decoder.scheduler.seats.size)):
        try:
            yield draft
        finally:
            decoder.scheduler.release(held)
