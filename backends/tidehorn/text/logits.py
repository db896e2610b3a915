"""Gathers the logits that a request asked for."""

import torch

from tidehorn.device import Download

MOST_BYTES = 256 << 20  # in a response


def join(runs: dict[int, Download], start: int, end: int) -> bytes:
    """FP32 [positions, vocabulary]. Runs overlap if their sequence was computed twice, and go on into wrong drafts."""
    rows = {first + index: row for first, run in runs.items() for index, row in enumerate(run.wait())}
    return (
        torch.stack([rows[position] for position in range(start, end)]).float().numpy().tobytes()
        if end > start
        else b""
    )
