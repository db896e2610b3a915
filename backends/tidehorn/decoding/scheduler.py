"""Decides which tokens each step computes. It holds no tensors.

The next step is scheduled before the last one is finished, so a sequence's newest token is often known only to the
device. A sequence that turns out to have ended has then run one step too many, whose result is dropped.
"""

import sys
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from itertools import accumulate
from typing import NamedTuple

from tidehorn.decoding.pool import Pool
from tidehorn.decoding.sequence import Sequence
from tidehorn.decoding.window import Reach

MAX_CHUNKS = 32  # sequences that may add several tokens to one step; it bounds the grids of the prefill kernels


class Row(NamedTuple):
    sequence: Sequence
    position: int
    length: int


@dataclass
class Step:
    singles: list[Row] = field(default_factory=list)
    chunks: list[Row] = field(default_factory=list)
    choosing: list[Row] = field(default_factory=list)  # each ends where a token is chosen
    admitted: dict[Sequence, int] = field(default_factory=dict)  # and how many of its tokens a copy brings its seat
    # By pool, the source of each target. A branch that is preempted at once may leave its target to a later copy.
    copies: dict[str, dict[int, int]] = field(default_factory=dict)
    tokens: int = 0

    @cached_property
    def rows(self) -> list[Row]:
        """In the order of their tokens, once the step is scheduled."""
        return self.singles + self.chunks

    @cached_property
    def firsts(self) -> list[int]:
        """Where each row's tokens start."""
        return list(accumulate((row.length for row in self.rows), initial=0))

    @cached_property
    def special(self) -> list[Sequence]:
        return [row.sequence for row in self.rows if row.sequence.special]


class Scheduler:
    def __init__(
        self, seats: Pool, pages: Pool, page_size: int, max_step_tokens: int, reuse_prefixes: bool,
        max_choices: int = sys.maxsize, reach: Reach = Reach(),
    ) -> None:  # fmt: skip
        self.seats, self.pages, self.page_size, self.reach = seats, pages, page_size, reach
        self.max_step_tokens, self.max_choices, self.reuse_prefixes = max_step_tokens, max_choices, reuse_prefixes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.parked: list[Sequence] = []  # have branched, and keep their state for their children

    def add(self, sequence: Sequence) -> None:
        # Because it fits alone, the oldest sequence can always take what it needs from the others.
        assert self._most_pages(sequence.final_length - 1) <= self.pages.size
        (self.waiting.appendleft if sequence.parent else self.waiting.append)(sequence)

    def end(self, sequence: Sequence, reason: str) -> None:
        if sequence.finish_reason:
            return
        sequence.finish_reason = reason
        if not sequence.seat:
            self.waiting.remove(sequence)
        elif reason == "branch":
            self.running.remove(sequence)
            self.parked.append(sequence)
        else:
            self._unseat(sequence)

    def release(self, sequences: Iterable[Sequence]) -> None:
        """Drops the state of those that are parked. A child that starts later computes it again."""
        for sequence in sequences:
            if sequence.seat and sequence.finish_reason:
                self._unseat(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Takes back the end of a parked sequence. A recurrent state cannot do that, and must be whole."""
        del sequence.tokens[length:], sequence.log_probs[length - sequence.prompt_length :]
        sequence.computed, kept = min(sequence.computed, length), self._pages_for(length)
        self.pages.free(sequence.pages[kept:])
        del sequence.pages[kept:]

    def schedule(self) -> Step:
        step = Step()
        for sequence in self.running:  # preemption shortens the list from its end as this goes
            self._advance(sequence, step)
        while self.waiting and self._has_room(step) and self._admit(self.waiting[0], step):
            sequence = self.waiting.popleft()
            sequence.parent = None
            self.running.append(sequence)
            self._advance(sequence, step)
        if self.parked and not self.running and any(one.is_branch for one in self.waiting):
            self._unseat(self.parked[0])  # the parked wait for a branch that waits for their room
        return step

    def finish(self, step: Step, results: list[list[float]]) -> list[Sequence]:
        """Gives each choosing row its result, and returns the sequences that grew or branched.

        A result is a token and its log-probability, then any candidates in the same form.
        """
        grown = []
        for (sequence, position, length), result in zip(step.choosing, results):
            if sequence.sampling.branching:
                sequence.picks[position + length] = int(result[0]), result[1]
                if position + length < len(sequence.tokens):
                    continue
            sequence.awaited -= 1
            if sequence.finish_reason:
                continue
            if self.reuse_prefixes and sequence.seat:
                self._offer_pages(sequence)
            grown.append(sequence)
            if sequence.sampling.branching:
                sequence.candidates = result[2:]
                self.end(sequence, "branch")
            elif reason := sequence.add(int(result[0]), result[1]):
                self.end(sequence, reason)
        return grown

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _most_pages(self, tokens: int) -> int:
        """That a sequence of this length holds at once."""
        return self.reach.most_pages(tokens, self.page_size, self.max_step_tokens)

    def _has_room(self, step: Step) -> bool:
        choices = len(step.choosing) < self.max_choices
        return choices and step.tokens < self.max_step_tokens and len(step.chunks) < MAX_CHUNKS

    def _advance(self, sequence: Sequence, step: Step) -> None:
        known = len(sequence.tokens) + sequence.awaited
        length = min(known - sequence.computed, self.max_step_tokens - step.tokens)
        if not length or known == sequence.final_length or (length > 1 and len(step.chunks) == MAX_CHUNKS):
            return
        settled = known - sequence.drafted  # the places from here on get a choice
        if len(step.choosing) + sequence.computed + length + 1 - max(settled, sequence.computed + 1) > self.max_choices:
            return
        missing = self._pages_for(sequence.computed + length) - len(sequence.pages)
        if missing > 0:
            self.pages.free(self.reach.leave_behind(sequence.pages, min(sequence.computed, settled), self.page_size))
            while self.pages.available < missing and self.parked:
                self._unseat(self.parked[0])
            while self.pages.available < missing:
                youngest = self.running[-1]
                self._unseat(youngest)
                self.waiting.appendleft(youngest)
                if youngest is sequence:
                    return
            sequence.pages += self.pages.allocate(missing)
        row = Row(sequence, sequence.computed, length)
        (step.singles if length == 1 else step.chunks).append(row)
        step.tokens += length
        sequence.computed += length
        if sequence.drafted:
            ends = range(max(settled, row.position + 1), min(sequence.computed + 1, known))
            step.choosing += [row._replace(length=end - row.position) for end in ends]
        if sequence.computed == known:
            sequence.awaited += 1
            step.choosing.append(row)

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Seats the sequence if its whole prompt fits and leaves each running sequence a page to grow into."""
        if sequence.parent and sequence.parent.seat:
            return self._inherit(sequence, sequence.parent, step)
        if not self.seats.available or sequence.awaited:
            return False
        reused = self._find_prefix(sequence) if self.reuse_prefixes and not sequence.sampling.context_logits else []
        self.reach.leave_behind(reused, len(reused) * self.page_size, self.page_size)
        length, held = len(sequence.tokens), list(filter(None, reused))
        missing = min(self._pages_for(length) - len(reused), self._most_pages(length) - len(held))
        revived = sum(not self.pages.holders(page) for page in held)
        spare = self.pages.available - missing - revived
        if spare < len(self.running) and spare < sum(map(self._will_grow, self.running)):
            return False
        [sequence.seat] = self.seats.allocate(1)
        sequence.pages = self.pages.fork(reused) + self.pages.allocate(0 if self.reach.window else missing)
        sequence.computed = len(reused) * self.page_size
        del sequence.page_keys[len(reused) :]
        step.admitted[sequence] = 0
        return True

    def _inherit(self, child: Sequence, parent: Sequence, step: Step) -> bool:
        """Shares the parent's pages, and copies its seat and any part-full page. The last child takes them over."""
        if not self.pages.available or not (self.seats.available or parent.children == 1):
            return False
        child.computed = step.admitted[child] = parent.computed
        child.page_keys = parent.page_keys.copy()
        parent.children -= 1
        if parent.children:
            [child.seat], child.pages = self.seats.allocate(1), self.pages.fork(parent.pages)
            step.copies.setdefault("seats", {})[child.seat] = parent.seat
        else:
            child.seat, child.pages, parent.seat, parent.pages = parent.seat, parent.pages, 0, []
            self._unseat(parent)
        if child.computed % self.page_size and self.pages.holders(shared := child.pages[-1]) > 1:
            child.pages[-1:] = self.pages.allocate(1)
            step.copies.setdefault("pages", {})[child.pages[-1]] = shared
            self.pages.free([shared])
        return True

    def _will_grow(self, sequence: Sequence) -> bool:
        return len(sequence.pages) < self._pages_for(sequence.final_length - 1)

    def _unseat(self, sequence: Sequence) -> None:
        (self.parked if sequence.finish_reason == "branch" else self.running).remove(sequence)
        self.seats.free([sequence.seat])
        self.pages.free(reversed(sequence.pages))  # a prefix outlives what follows it
        sequence.seat, sequence.pages, sequence.computed = 0, [], 0

    def _page_key(self, sequence: Sequence, index: int) -> bytes:
        """Names a full page by every token up to its end. The pages before it must have their keys."""
        keys = sequence.page_keys
        if index == len(keys):
            tokens = array("i", sequence.tokens[index * self.page_size : (index + 1) * self.page_size])
            start = b"%d:%b" % (sequence.sampling.adapter, sequence.sampling.salt)
            keys.append(blake2b((keys[-1] if keys else start) + tokens.tobytes(), digest_size=16).digest())
        return keys[index]

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        pages: list[int] = []
        # The last token is always computed, for its logits.
        while len(pages) < (len(sequence.tokens) - 1) // self.page_size:
            page = self.pages.find(self._page_key(sequence, len(pages)))
            if page is None:
                break
            pages.append(page)
        return pages

    def _offer_pages(self, sequence: Sequence) -> None:
        """Called once all of `sequence.tokens` are computed, so a failed step never leaves a page to be found."""
        for index in range(len(sequence.page_keys), (len(sequence.tokens) - sequence.drafted) // self.page_size):
            self.pages.name(sequence.pages[index], self._page_key(sequence, index))
