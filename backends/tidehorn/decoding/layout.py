"""Describes a step to the device, in one standing buffer that one copy refreshes."""

from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from tidehorn.decoding.scheduler import MAX_CHUNKS, Step
from tidehorn.device import Device
from tidehorn.mixers.base import TILE, Batch, Span

SPAN = len(Span._fields)


class Layout:
    """Whatever a step does not fill is zero, which points padding at entry 0 of each pool."""

    def __init__(self, device: Device, max_tokens: int, max_rows: int, max_pages: int, page_size: int) -> None:
        self.device, self.page_size = device, page_size
        shapes = {
            "seats": (max_tokens,),
            "adapters": (max_tokens,),
            "positions": (max_tokens,),
            "cells": (max_tokens,),
            "singles": (max_rows, SPAN),
            "chunks": (MAX_CHUNKS, SPAN),
            "tiles": (MAX_CHUNKS + max_tokens // TILE, SPAN),
            "choices": (max_rows, 4),  # the row's last token in the step, its seat, its length, its prompt's length
            "pages": (max_pages,),  # last, so that only the part in use is copied
        }
        sizes = [int(np.prod(shape)) for shape in shapes.values()]
        starts = list(accumulate((size + -size % 64 for size in sizes), initial=0))  # TensorRT wants 256 bytes
        self._starts = dict(zip(shapes, starts))
        self._buffer = device.zeros(starts[-1], dtype=torch.int32)
        self.fields = {
            name: self._buffer[start : start + size].view(shape)
            for (name, shape), start, size in zip(shapes.items(), starts, sizes)
        }

    def describe(self, step: Step) -> NDArray[np.int32]:
        rows = step.rows
        pages = np.fromiter(chain.from_iterable(row.sequence.pages for row in rows), np.int32)
        firsts = dict(zip((row.sequence for row in rows), step.firsts))
        page_lists = accumulate((len(row.sequence.pages) for row in rows), initial=0)
        spans = [
            (firsts[sequence], length, position, sequence.seat, sequence.source, page_list, 0)
            for (sequence, position, length), page_list in zip(rows, page_lists)
        ]
        tiles = [
            (token + skipped, length - skipped, position + skipped, seat, source, page_list, skipped)
            for token, length, position, seat, source, page_list, _ in spans[len(step.singles) :]
            for skipped in range(0, length, TILE)
        ]
        choices = [
            (firsts[sequence] + length - 1, sequence.seat, position + length, sequence.prompt_length)
            for sequence, position, length in step.choosing
        ]
        table = np.fromiter(chain.from_iterable(spans), np.int32).reshape(-1, SPAN)
        first, _, start, seats, _, page_list, _ = np.repeat(table, table[:, 1], axis=0).T  # one column for each token
        positions = start + np.arange(step.tokens) - first
        contents = {
            "seats": seats,
            "adapters": np.repeat([row.sequence.sampling.adapter for row in rows], table[:, 1]),
            "positions": positions,
            "cells": pages[page_list + positions // self.page_size] * self.page_size + positions % self.page_size,
            "singles": table[: len(step.singles)].ravel(),
            "chunks": table[len(step.singles) :].ravel(),
            "tiles": np.fromiter(chain.from_iterable(tiles), np.int32),
            "choices": np.fromiter(chain.from_iterable(choices), np.int32),
            "pages": pages,
        }
        host = np.zeros(self._starts["pages"] + len(pages), np.int32)
        for name, content in contents.items():
            host[self._starts[name] :][: len(content)] = content
        return host

    def write(self, host: NDArray[np.int32]) -> None:
        self._buffer[: len(host)].copy_(self.device.stage(host), non_blocking=True)

    def batch(self, tokens: int, chunked: bool) -> Batch:
        """Views that hold any step of up to this many tokens."""
        chunks = min(MAX_CHUNKS, tokens // 2) if chunked else 0
        return Batch(
            positions=self.fields["positions"][:tokens],
            cells=self.fields["cells"][:tokens],
            singles=self.fields["singles"][:tokens],
            chunks=self.fields["chunks"][:chunks],
            tiles=self.fields["tiles"][: chunks + tokens // TILE if chunked else 0],
            pages=self.fields["pages"],
        )
