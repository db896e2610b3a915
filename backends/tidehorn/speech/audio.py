"""Turns what clients send into 16 kHz mono INT16 samples."""

import io
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby

import av
import numpy as np
from numpy.typing import NDArray

from tidehorn.errors import RequestError
from tidehorn.speech import SAMPLE_RATE

Samples = NDArray[np.int16]

MAX_BYTES, MAX_SECONDS = 1 << 30, 10 * 3600
MOST_DAMAGED = 0.1  # of a file's packets. Recordings often have a few, or junk after their end.
RESAMPLED_AT_ONCE = 1 << 18  # a call costs more than a codec's small frame does
# An upload is only ever data. Playlists and the like, which name other files or addresses, are not among these.
CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"

warnings.filterwarnings("ignore", "The demuxer did not use these options: {'max_size'")  # only WAV has it


def check_seconds(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"the audio is longer than the limit of {MAX_SECONDS // 3600} hours a request")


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


def _packets(content: bytes) -> Iterator[av.Packet[av.AudioStream]]:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    # For WAV: large packets, and no search through them for another codec, which takes longer than decoding.
    options |= {"max_size": "32768", "max_probe_packets": "1"}
    with av.open(io.BytesIO(content), "r", container_options=options, buffer_size=1 << 20) as container:
        if not container.streams.audio:
            raise RequestError("the file has no sound track")
        yield from container.demux(container.streams.audio[0])


def _seconds(packet: av.Packet[av.AudioStream]) -> float:
    return (packet.duration or 0) * float(packet.time_base or 0)


def _frames(content: bytes) -> Iterator[av.AudioFrame]:
    """A damaged packet gives silence, so that what follows it keeps its time."""
    damaged = count = 0
    seconds, last = 0.0, None
    for packet in _packets(content):
        count += 1
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged += 1
            frames = [_silence(last)] if last else []
        for last in frames:
            check_seconds(seconds := seconds + last.samples / last.sample_rate)
            yield last
    if damaged > max(1, MOST_DAMAGED * count):
        raise RequestError(f"AUDIO is corrupt: {damaged} of its {count} packets cannot be decoded")


def _silence(like: av.AudioFrame) -> av.AudioFrame:
    frame = av.AudioFrame(like.format, like.layout, like.samples)
    frame.sample_rate, frame.time_base = like.sample_rate, like.time_base
    for plane in frame.planes:
        plane.update(bytes(plane.buffer_size))
    return frame


def _joined(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    waiting = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        waiting.write(frame)
        if waiting.samples >= RESAMPLED_AT_ONCE and (block := waiting.read()):
            yield block
    if waiting.samples and (block := waiting.read()):
        yield block


def _resampled(content: bytes) -> Iterator[av.AudioFrame]:
    """Joined files and broadcasts change their rate or channels as they go, and each run needs its own resampler."""
    runs = groupby(_frames(content), lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate))
    for (kind, _, _), frames in runs:
        # Packed floats may be on any scale. rematrix_maxval makes the downmix an average, which cannot clip.
        target = "flt" if kind in ("flt", "dbl") else "s16"
        resampler = av.AudioResampler(target, "mono", SAMPLE_RATE, options={"rematrix_maxval": "1"}, threads=1)
        with ThreadPoolExecutor(1) as helper:  # it resamples one block while the next is decoded
            pending: deque[Future[list[av.AudioFrame]]] = deque()
            for block in chain(_joined(frames), [None]):
                pending.append(helper.submit(resampler.resample, block))
                while len(pending) > (2 if block else 0):
                    yield from pending.popleft().result()


def from_file(content: bytes) -> Samples:
    if not content:
        raise RequestError("the audio is empty: AUDIO has no bytes")
    try:
        seconds = 0.0
        for packet in _packets(content):  # far quicker than decoding, and headers often lack the length
            check_seconds(seconds := seconds + _seconds(packet))
        pieces = [frame.to_ndarray()[0] for frame in _resampled(content)]
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"AUDIO is corrupt, or not an audio or video file: {cause}") from error
    if not pieces:
        raise RequestError("the audio is empty: the file has no samples")
    runs = (np.concatenate(list(run)) for _, run in groupby(pieces, lambda piece: piece.dtype))
    whole = [run if run.dtype == np.int16 else _quantise(run) for run in runs]
    return whole[0] if len(whole) == 1 else np.concatenate(whole)
