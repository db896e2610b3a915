"""Runs steps on the device: the forward pass, the head, the logit rules and the choice of tokens.

Every seat's tokens are kept on the device, and a step reads its inputs from there, so the host can launch a step
without knowing what the one before it chose.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tidehorn.decoding import choice
from tidehorn.decoding.layout import Layout
from tidehorn.decoding.rules import Rows, Rule
from tidehorn.decoding.scheduler import Step
from tidehorn.decoding.sequence import Sequence
from tidehorn.device import Download
from tidehorn.network import Network, Tap
from tidehorn.program import BlockCall, bucket_for, buckets


def _show(step: Step, mixer: str, inputs: Tensor) -> None:
    first = 0
    for sequence, position, length in step.singles + step.chunks:
        if sequence.tap:
            sequence.tap(mixer, position, inputs[first : first + length])
        first += length


class Runner:
    def __init__(self, network: Network, rules: list[Rule]) -> None:
        self.network, self.rules = network, rules
        device = self.device = network.device
        limits, seats = network.manifest.limits, network.capacity.seats
        self.token_sizes, self.row_sizes = buckets("decode", limits), buckets("head", limits)
        max_rows = limits.max_batch_size
        max_pages = seats * -(-limits.max_sequence_length // limits.page_size)
        self.layout = Layout(device, limits.max_step_tokens, max_rows, max_pages, limits.page_size)

        self.history = device.zeros(seats + 1, limits.max_sequence_length + 1, dtype=torch.int32)
        # Each seat's settings, for the choice and for each rule. FP64 holds token ids and 32-bit keys exactly.
        self._choices = device.zeros(seats + 1, choice.WIDTH, dtype=torch.float64)
        self._settings = [device.zeros(seats + 1, rule.width, dtype=torch.float64) for rule in rules]
        self._users: list[set[int]] = [set() for _ in rules]  # the seats whose settings are not zeros

        [head] = network.program.passes["head"].stages
        assert isinstance(head, BlockCall)
        block = network.program.blocks[head.block]
        [hidden], [logits] = block.inputs.values(), block.outputs.values()
        self._hidden = hidden.empty(max_rows, device=device.torch).zero_()
        self._padded_logits = device.zeros(max_rows, *logits.shape, dtype=torch.float32)
        self.logits = self._padded_logits[:, : network.manifest.vocab_size]
        self._results = device.zeros(max_rows, 2, dtype=torch.float32)  # token, log-probability
        # That pair again, then the likeliest tokens: enough that a beam goes on though all its end tokens are there.
        ends = len(network.manifest.text.end_tokens) + 1 if network.manifest.text else 0
        self._candidates = min(limits.max_beam_width + max(limits.max_beam_width, ends), self.logits.shape[1])
        self._ranked = device.zeros(max_rows, 2 + 2 * self._candidates, dtype=torch.float32)
        self._prepare()

    def _prepare(self) -> None:
        for size in reversed(self.token_sizes):  # largest first, so that the smaller graphs fit in its memory
            if size > 1:
                self.device.prepare(self._forward, size, True)
            if size <= bucket_for(self.network.capacity.seats, self.token_sizes):
                self.device.prepare(self._forward, size, False)
        for size in reversed(self.row_sizes):
            self.device.prepare(self._head, size)
            for index in range(len(self.rules)):
                self.device.prepare(self._apply_rule, size, index)
            self.device.prepare(self._choose, size)
            self.device.prepare(self._rank, size)

    def run(self, step: Step) -> Download:
        """Launches the step, and the download of what `Scheduler.finish` takes."""
        device, rows = self.device, len(step.choosing)
        if step.admitted:
            self._admit(step.admitted)
        for pool, pairs in step.copies.items():
            self.network.copy_entries(pool, *device.upload(np.array(pairs)).T)
        self.layout.write(step)
        tokens = bucket_for(step.tokens, self.token_sizes) if device.tuned else step.tokens
        if any(row.sequence.tap for row in step.singles + step.chunks):
            self._forward(tokens, bool(step.chunks), partial(_show, step))  # a graph has no place for a call
        elif any(row.sequence.logits is not None for row in step.singles + step.chunks):
            self._keep_logits(step, self._forward(tokens, bool(step.chunks)))
        else:
            device.launch(self._forward, tokens, bool(step.chunks))
        branching = any(row.sequence.sampling.branching for row in step.choosing)
        if rows:
            size = bucket_for(rows, self.row_sizes) if device.tuned else rows
            device.launch(self._head, size)
            for index, users in enumerate(self._users):
                if users and not users.isdisjoint(row.sequence.seat for row in step.choosing):
                    device.launch(self._apply_rule, size, index)
            device.launch(self._choose, size)
            if branching:
                device.launch(self._rank, size)
        return device.download((self._ranked if branching else self._results)[:rows])

    def _admit(self, sequences: list[Sequence]) -> None:
        upload, stride = self.device.upload, self.history.stride(0)
        seats = [sequence.seat for sequence in sequences]
        index = upload(np.array(seats))
        self._choices[index] = upload(np.array([choice.settings(one.sampling) for one in sequences], np.float64))
        for rule, table, users in zip(self.rules, self._settings, self._users):
            given = [rule.settings(sequence.sampling) for sequence in sequences]
            if any(given) or not users.isdisjoint(seats):
                settings = np.zeros((len(seats), rule.width))
                for seat, numbers, own in zip(seats, settings, given):
                    numbers[: len(own)] = own
                    (users.add if own else users.discard)(seat)
                table[index] = upload(settings)
        places = np.concatenate([sequence.seat * stride + np.arange(len(sequence.tokens)) for sequence in sequences])
        tokens = np.concatenate([sequence.tokens for sequence in sequences], dtype=np.int32)
        self.history.view(-1)[upload(places)] = upload(tokens)

    def _forward(self, size: int, chunked: bool, tap: Tap | None = None) -> Tensor:
        batch = self.layout.batch(size, chunked)
        tokens = self.history[self.layout.fields["seats"][:size], batch.positions]
        hidden = self.network.run("decode", batch, tokens, batch.positions, tap=tap)
        last = self.layout.fields["choices"][:size, 0]
        torch.index_select(hidden, 0, last, out=self._hidden[: len(last)])
        return hidden

    def _keep_logits(self, step: Step, hidden: Tensor) -> None:
        rows = step.singles + step.chunks
        for row, own in zip(rows, hidden[: step.tokens].split([row.length for row in rows])):
            for run in own.split(self.row_sizes[-1]) if row.sequence.logits is not None else ():
                padded = pad(run, (0, 0, 0, bucket_for(len(run), self.row_sizes) - len(run)))
                logits = self.network.run("head", None, padded)[: len(run), : self.logits.shape[1]]
                row.sequence.logits.append(logits.float().cpu())

    def _head(self, size: int) -> None:
        self._padded_logits[:size] = self.network.run("head", None, self._hidden[:size])

    def _rows(self, size: int) -> Rows:
        _, seats, lengths, prompt_lengths = self.layout.fields["choices"][:size].unbind(1)
        return Rows(seats, lengths, prompt_lengths, self.history)

    def _apply_rule(self, size: int, index: int) -> None:
        rows = self._rows(size)
        self.rules[index].apply(self.logits[:size], rows, self._settings[index][rows.seats])

    def _choose(self, size: int) -> None:
        choose = choice.choose
        if self.device.tuned:
            from tidehorn.decoding.choice_kernel import choose
        rows = self._rows(size)
        tokens, log_probs = choose(self.logits[:size], rows.chosen, self._choices[rows.seats])
        self.history[rows.seats, rows.lengths] = tokens
        self._results[:size, 0], self._results[:size, 1] = tokens, log_probs

    def _rank(self, size: int) -> None:
        log_probs, tokens = self.logits[:size].log_softmax(1).topk(self._candidates)
        self._ranked[:size] = torch.cat([self._results[:size], torch.stack([tokens, log_probs], 2).flatten(1)], 1)
