"""Turns what clients send into 16 kHz mono INT16 samples."""

from io import BytesIO
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from tidehorn.errors import RequestError
from tidehorn.speech import codecs, parts

Samples = NDArray[np.int16]

MAX_BYTES = 1 << 30
MOST_DAMAGED = 0.1  # of a file's packets. Recordings often have a few, or junk after their end.


def _quantise(wave: NDArray[np.float32]) -> Samples:
    peak = max(wave.max(), -wave.min())
    if not np.isfinite(peak):
        raise RequestError("the audio has samples that are not finite (NaN or infinity)")
    scaled = wave * np.float32(32768 / max(peak, 1))  # clipping would wreck samples that are on an integer scale
    return np.rint(scaled, out=scaled).clip(-32768, 32767, out=scaled).astype(np.int16)


def from_wave(wave: NDArray[np.float32], length: int | None) -> Samples:
    """`wave` is at 16 kHz, and may be padded beyond `length`."""
    if length is not None and not 0 <= length <= len(wave):
        raise RequestError(f"WAV_LENS is {length}, but WAV has {len(wave)} samples")
    if not len(wave[:length]):
        raise RequestError("the audio is empty: WAV has no samples")
    return _quantise(wave[:length])


def from_file(content: bytes) -> Samples:
    if not content:
        raise RequestError("the audio is empty: AUDIO has no bytes")
    times = codecs.packet_times(BytesIO(content))
    decoded, count = parts.decode(content, times), len(times) - 1
    pieces, damaged = [piece for own, _ in decoded for piece in own], sum(own for _, own in decoded)
    if damaged > max(1, MOST_DAMAGED * count):
        raise RequestError(f"AUDIO is corrupt: {damaged} of its {count} packets cannot be decoded")
    if not pieces:
        raise RequestError("the audio is empty: the file has no samples")
    runs = (np.concatenate(list(run)) for _, run in groupby(pieces, lambda piece: piece.dtype))
    whole = [run if run.dtype == np.int16 else _quantise(run) for run in runs]
    return whole[0] if len(whole) == 1 else np.concatenate(whole)
