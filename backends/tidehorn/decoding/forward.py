"""Runs the layers for a step. This is all that the other ranks of a parallel model do."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tidehorn.decoding.layout import Layout
from tidehorn.decoding.scheduler import Step
from tidehorn.network import Network, Tap
from tidehorn.program import ADAPTED, bucket_for


class Order(NamedTuple):
    """A step, with nothing in it that cannot be sent to another process."""

    layout: NDArray[np.int32]
    copies: dict[str, dict[int, int]]
    graph: tuple[str, int, bool]  # the pass, its bucket, and whether there are chunks


class Forward:
    def __init__(self, network: Network) -> None:
        self.network, self.device = network, network.device
        limits, seats = network.manifest.limits, network.capacity.seats
        self.sizes, self.max_rows = network.sizes("decode"), limits.max_batch_size
        max_pages = seats * -(-limits.max_sequence_length // limits.page_size)
        self.layout = Layout(self.device, limits.max_step_tokens, self.max_rows, max_pages, limits.page_size)
        self.history = self.device.zeros(seats + 1, limits.max_sequence_length + 1, dtype=torch.int32)
        self.hidden = torch.empty(0)  # the last layer's output at each choice; the first run gives it its shape
        for name in (name for name in network.program.passes if name.startswith("decode")):
            for size in reversed(self.sizes):  # largest first, so that the smaller graphs fit in its memory
                if size > 1:
                    self.device.prepare(self._run, name, size, True)
                if size <= bucket_for(seats, self.sizes):
                    self.device.prepare(self._run, name, size, False)

    def order(self, step: Step) -> Order:
        adapted = self.network.manifest.adapters and any(row.sequence.sampling.adapter for row in step.rows)
        size = bucket_for(step.tokens, self.sizes) if self.device.tuned else step.tokens
        graph = "decode" + ADAPTED * bool(adapted), size, bool(step.chunks)
        return Order(self.layout.describe(step), step.copies, graph)

    def obey(self, order: Order, tap: Tap | None = None) -> Tensor | None:
        """A graph has no place for a call. So a `tap` takes none, and then every token's output is returned."""
        for pool, pairs in order.copies.items():
            self.network.copy_entries(pool, *self.device.upload(np.array(list(pairs.items()))).T)
        self.layout.write(order.layout)
        if tap:
            return self._run(*order.graph, tap)
        self.device.launch(self._run, *order.graph)
        return None

    def _run(self, name: str, size: int, chunked: bool, tap: Tap | None = None) -> Tensor:
        batch, fields = self.layout.batch(size, chunked), self.layout.fields
        tokens = self.history[fields["seats"][:size], batch.positions]
        hidden = self.network.run(name, batch, tokens, batch.positions, fields["adapters"][:size], tap=tap)
        if not len(self.hidden):
            self.hidden = hidden.new_zeros(self.max_rows, hidden.shape[1])
        last = fields["choices"][:size, 0]
        torch.index_select(hidden, 0, last, out=self.hidden[: len(last)])
        return hidden
