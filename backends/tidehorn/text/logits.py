"""Gathers the logits that a request asked for."""

from torch import Tensor

from tidehorn.device import Download

MOST_BYTES = 256 << 20  # in a response


def by_position(runs: dict[int, Download]) -> dict[int, Tensor]:
    """Runs overlap if their sequence was computed twice, and go on into wrong drafts."""
    return {first + index: row for first, run in runs.items() for index, row in enumerate(run.wait())}


def join(rows: dict[int, Tensor], start: int, count: int) -> bytes:
    """FP32 [count, vocabulary]."""
    return b"".join(rows[position].float().numpy().tobytes() for position in range(start, start + count))
