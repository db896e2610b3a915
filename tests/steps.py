"""Made-up steps, for testing mixers."""

import random

import torch

from tidehorn.decoding.layout import Layout
from tidehorn.decoding.scheduler import Row, Step
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.device import Device

ENTRIES = 12  # seats and sources


def make_batch(device, spans, page_size=16, padding=0):
    """`spans` are (position, length) pairs. Seats, sources and pages are dealt out of order.

    Returns the batch, its count of real tokens, and the count of pages.
    """
    shuffle = random.Random(0).sample
    counts = [-(-(position + length) // page_size) for position, length in spans]
    pages = shuffle(range(1, sum(counts) + 1), sum(counts))
    step = Step(tokens=sum(length for _, length in spans))
    seats, sources = (shuffle(range(1, ENTRIES), len(spans)) for _ in range(2))
    for (position, length), count, seat, source in zip(spans, counts, seats, sources):
        sequence = Sequence([0], Sampling(1), source, seat=seat, pages=[pages.pop() for _ in range(count)])
        (step.singles if length == 1 else step.chunks).append(Row(sequence, position, length))
    layout = Layout(Device(device), step.tokens + padding, ENTRIES, sum(counts), page_size)
    layout.write(layout.describe(step))
    return layout.batch(step.tokens + padding, bool(step.chunks)), step.tokens, sum(counts) + 1


def fresh_states(mixer, entries, device, *inputs):
    """A mixer's state and its extras, full of what an earlier request might have left."""
    entry = mixer.state(16, *inputs).entry
    specs = {"": entry} | mixer.extras(entry, *inputs)
    states = {name: spec.empty(entries, device=device) for name, spec in specs.items()}
    for state in states.values():
        state.view(torch.uint8).fill_(255)  # NaN, in every type that has one
    return states.pop(""), states
