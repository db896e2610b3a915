"""Runs steps on the device: the forward pass, the head, the logit rules and the choice of tokens.

Every seat's tokens are kept on the device, and a step reads its inputs from there, so the host can launch a step
without knowing what the one before it chose.
"""

from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tidehorn.decoding import choice, guides
from tidehorn.decoding.forward import Forward
from tidehorn.decoding.ranks import Followers
from tidehorn.decoding.rules import Rows, Rule
from tidehorn.decoding.scheduler import Step
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.device import Download
from tidehorn.network import Network
from tidehorn.program import BlockCall, bucket_for


class Runner:
    def __init__(self, network: Network, rules: list[Rule]) -> None:
        self.network, self.rules = network, rules
        device = self.device = network.device
        limits, seats = network.manifest.limits, network.capacity.seats
        self.followers = Followers(network)
        self.forward = Forward(network)
        self.history, self.row_sizes, max_rows = self.forward.history, network.sizes("head"), limits.max_batch_size

        # Each seat's settings, for the choice and for each rule. FP64 holds token ids and 32-bit keys exactly.
        self._choices = device.zeros(seats + 1, choice.WIDTH, dtype=torch.float64)
        self._settings = [device.zeros(seats + 1, rule.width, dtype=torch.float64) for rule in rules]
        self._users: list[set[int]] = [set() for _ in rules]  # the seats whose settings are not zeros
        self._samplings: dict[int, Sampling | None] = {}  # by seat

        [head] = network.program.passes["head"].stages
        assert isinstance(head, BlockCall)
        block = network.program.blocks[head.block]
        [hidden], [logits] = block.inputs.values(), block.outputs.values()
        self.width = hidden.shape[0]
        self._padded_logits = device.zeros(max_rows, *logits.shape, dtype=torch.float32)
        self.logits = self._padded_logits[:, : network.manifest.vocab_size]
        self._allowed = device.zeros(max_rows, -(-self.logits.shape[1] // 32), dtype=torch.int32)
        self._results = device.zeros(max_rows, 2, dtype=torch.float32)  # token, log-probability
        # That pair again, then the likeliest tokens: enough that a beam goes on though all its end tokens are there.
        ends = len(network.manifest.text.end_tokens) + 1 if network.manifest.text else 0
        self._candidates = min(limits.max_beam_width + max(limits.max_beam_width, ends), self.logits.shape[1])
        self._ranked = device.zeros(max_rows, 2 + 2 * self._candidates, dtype=torch.float32)
        for size in reversed(self.row_sizes):
            for work in self._head, self._apply_guides, self._choose, self._rank, self._head_and_choose:
                device.prepare(work, size)
            for index in range(len(rules)):
                device.prepare(self._apply_rule, size, index)

    def run(self, step: Step) -> Download:
        self.start(step)
        return self.choose(step)

    def start(self, step: Step) -> None:
        """Launches the step's layers, and its head too if the host has work to do before the choice."""
        if step.admitted:
            self._admit(step.admitted, step.copies.get("seats", {}))
        order = self.forward.order(step)
        watched = [  # the rows in a prompt that wants to be shown, and where their tokens are
            (sequence, position, slice(first, first + min(length, sequence.prompt_length - position)))
            for (sequence, position, length), first in (zip(step.rows, step.firsts) if step.special else ())
            if position < sequence.prompt_length and (sequence.tap or sequence.sampling.context_logits)
        ]

        def show(name: str, given: Tensor, made: Tensor) -> None:
            for sequence, position, tokens in watched:
                if sequence.tap:
                    sequence.tap(name, position, given[tokens], made[tokens])

        with self.followers.obeying(order):
            hidden = self.forward.obey(order, show if watched else None)
        for sequence, position, tokens in watched:
            if hidden is not None and sequence.sampling.context_logits:
                self._keep_context_logits(sequence, position, hidden[tokens])
        if step.special:
            self.fill_logits(step)
        for index, (sequence, position, length) in enumerate(step.choosing if step.special else ()):
            if sequence.sampling.generation_logits:
                sequence.logits[position + length - 1] = self.device.download(self.logits[index : index + 1])

    def fill_logits(self, step: Step) -> None:
        """A step that no rule, guide or beam has a part in leaves `logits` alone."""
        if step.choosing:
            self.device.launch(self._head, self._size(step))

    def choose(self, step: Step) -> Download:
        """Launches the rest, and the download of what `Scheduler.finish` takes. Guides need their tokens known."""
        device, size = self.device, self._size(step)
        ranked = any(row.sequence.sampling.branching and row.sequence.sampling.ranked for row in step.choosing)
        seats = [row.sequence.seat for row in step.choosing]
        rules = [index for index, users in enumerate(self._users) if users and not users.isdisjoint(seats)]
        if seats and not (step.special or rules or ranked):
            device.launch(self._head_and_choose, size)
        elif seats:
            if not step.special:
                self.fill_logits(step)
            for index in rules:
                device.launch(self._apply_rule, size, index)
            if any(sequence.guide for sequence in step.special):
                allowed = device.staging(self._allowed[: len(step.choosing)])
                guides.mark_allowed(step.choosing, allowed.numpy())
                self._allowed[: len(allowed)].copy_(allowed, non_blocking=True)
                device.launch(self._apply_guides, size)
            device.launch(self._choose, size)
            if ranked:
                device.launch(self._rank, size)
        return device.download((self._ranked if ranked else self._results)[: len(step.choosing)])

    def _size(self, step: Step) -> int:
        return bucket_for(len(step.choosing), self.row_sizes) if self.device.tuned else len(step.choosing)

    def _admit(self, sequences: dict[Sequence, int], copies: dict[int, int]) -> None:
        upload, seats = self.device.upload, [sequence.seat for sequence in sequences]
        self._set_rules(seats, [sequence.sampling for sequence in sequences])
        if copies:
            targets, sources = upload(np.array(list(copies.items()))).T
            filled = self.history[:, : max(sequences.values())]
            filled[targets] = filled[sources]
        news = [sequence.tokens[start:] for sequence, start in sequences.items()]
        counts = np.fromiter(map(len, news), int)
        starts = np.array(seats) * self.history.stride(0) + list(sequences.values())
        places = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(counts.sum())
        self.history.view(-1)[upload(places)] = upload(np.fromiter(chain.from_iterable(news), np.int32))

    def _set_rules(self, seats: list[int], samplings: list[Sampling]) -> None:
        """Branches share their sampling, and mostly take over a seat that has it already."""
        changed = {seat: own for seat, own in zip(seats, samplings) if self._samplings.get(seat) is not own}
        if not changed:
            return
        self._samplings |= dict.fromkeys(changed)  # until all is written, in case that fails
        index = self.device.upload(np.array(list(changed)))
        self._choices[index] = self.device.upload(np.array(list(map(choice.settings, changed.values())), np.float64))
        for rule, table, users in zip(self.rules, self._settings, self._users):
            given = list(map(rule.settings, changed.values()))
            if any(given) or not users.isdisjoint(changed):
                settings = np.zeros((len(changed), rule.width))
                for seat, numbers, own in zip(changed, settings, given):
                    numbers[: len(own)] = own
                    (users.add if own else users.discard)(seat)
                table[index] = self.device.upload(settings)
        self._samplings |= changed

    def _keep_context_logits(self, sequence: Sequence, position: int, hidden: Tensor) -> None:
        for run in hidden.split(self.row_sizes[-1]):
            padded = pad(run, (0, 0, 0, bucket_for(len(run), self.row_sizes) - len(run)))
            logits = self.network.run("head", None, padded)[: len(run), : self.logits.shape[1]]
            sequence.logits[position] = self.device.download(logits)
            position += len(run)

    def _head(self, size: int) -> None:
        self._padded_logits[:size] = self.network.run("head", None, self.forward.hidden[:size])

    def _rows(self, size: int) -> Rows:
        _, seats, lengths, prompt_lengths = self.forward.layout.fields["choices"][:size].unbind(1)
        return Rows(seats, lengths, prompt_lengths, self.history)

    def _apply_guides(self, size: int) -> None:
        guides.ban_others(self.logits[:size], self._allowed[:size])

    def _apply_rule(self, size: int, index: int) -> None:
        rows = self._rows(size)
        self.rules[index].apply(self.logits[:size], rows, self._settings[index][rows.seats])

    def _head_and_choose(self, size: int) -> None:
        """Where nothing else reads the logits, they need no copy in FP32."""
        self._choose(size, self.network.run("head", None, self.forward.hidden[:size])[:, : self.logits.shape[1]])

    def _choose(self, size: int, logits: Tensor | None = None) -> None:
        choose = choice.choose
        if self.device.tuned:
            from tidehorn.decoding.choice_kernel import choose
        rows = self._rows(size)
        tokens, log_probs = choose(
            self.logits[:size] if logits is None else logits, rows.chosen, self._choices[rows.seats]
        )
        self.history[rows.seats, rows.lengths] = tokens
        self._results[:size, 0], self._results[:size, 1] = tokens, log_probs

    def _rank(self, size: int) -> None:
        log_probs, tokens = self.logits[:size].log_softmax(1).topk(self._candidates)
        self._ranked[:size] = torch.cat([self._results[:size], torch.stack([tokens, log_probs], 2).flatten(1)], 1)
