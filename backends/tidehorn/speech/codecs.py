"""Decodes a file's sound track, or a part of it, with FFmpeg."""

import warnings
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any, BinaryIO, NamedTuple

import av
from numpy.typing import NDArray

from tidehorn.errors import RequestError
from tidehorn.speech import SAMPLE_RATE

Decoded = tuple[list[NDArray[Any]], int]  # pieces of 16 kHz mono, INT16 or FP32, and the count of damaged packets

MAX_SECONDS = 10 * 3600
WARM_UP = 400  # packets before a part that its codec is given, since one may draw on those before it
RESAMPLED_AT_ONCE = 1 << 18  # a call costs more than a codec's small frame does
# An upload is only ever data. Playlists and the like, which name other files or addresses, are not among these.
CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"

warnings.filterwarnings("ignore", "The demuxer did not use these options: {'max_size'")  # only WAV has it


def check_seconds(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"the audio is longer than the limit of {MAX_SECONDS // 3600} hours a request")


@contextmanager
def _refusing_corrupt() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"AUDIO is corrupt, or not an audio or video file: {cause}") from error


def _packets(file: BinaryIO) -> Iterator[av.Packet[av.AudioStream]]:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    # For WAV: large packets, and no search through them for another codec, which takes longer than decoding.
    options |= {"max_size": "32768", "max_probe_packets": "1"}
    with av.open(file, "r", container_options=options, buffer_size=1 << 20) as container:
        if not container.streams.audio:
            raise RequestError("the file has no sound track")
        yield from container.demux(container.streams.audio[0])


def packet_times(file: BinaryIO) -> Sequence[float]:
    """The start of each, and then the end of the last. Far quicker than decoding, and headers often lack the length."""
    times = array("d", [0])
    with _refusing_corrupt():
        for packet in _packets(file):
            times.append(times[-1] + (packet.duration or 0) * float(packet.time_base or 0))
            check_seconds(times[-1])
    return times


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


def _resampled(decoded: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Joined files and broadcasts change their rate or channels as they go, and each run needs its own resampler."""
    runs = groupby(decoded, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate))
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


class Part(NamedTuple):
    """The packets from `start` to `stop`, which claim one of `shares` equal shares of the file's time."""

    start: int
    stop: int
    shares: int


def decode(file: BinaryIO, part: Part) -> Decoded:
    damaged = 0

    def frames() -> Iterator[av.AudioFrame]:
        """A damaged packet gives silence, so that what follows it keeps its time."""
        nonlocal damaged
        seconds, last = 0.0, None
        for index, packet in enumerate(islice(_packets(file), part.stop)):
            if index < part.start - WARM_UP and not packet.has_sidedata("new_extradata"):  # as joined Ogg files have
                continue
            try:
                decoded = packet.decode()
            except av.FFmpegError:
                damaged += index >= part.start
                decoded = [_silence(last)] if last else []
            for last in decoded:
                if index >= part.start:
                    seconds += last.samples / last.sample_rate
                    check_seconds(seconds * part.shares)
                    yield last

    with _refusing_corrupt():
        pieces = [frame.to_ndarray()[0] for frame in _resampled(frames())]
    return pieces, damaged
