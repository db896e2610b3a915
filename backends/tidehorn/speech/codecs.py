"""Decodes a file's sound track, or a part of it, with FFmpeg."""

import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, BinaryIO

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
def refusing_corrupt() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"AUDIO is corrupt, or not an audio or video file: {cause}") from error


def packets(file: BinaryIO) -> Iterator[av.Packet[av.AudioStream]]:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    # For WAV: large packets, and no search through them for another codec, which takes longer than decoding.
    options |= {"max_size": "32768", "max_probe_packets": "1"}
    with av.open(file, "r", container_options=options, buffer_size=1 << 20) as container:
        if not container.streams.audio:
            raise RequestError("the file has no sound track")
        yield from container.demux(container.streams.audio[0])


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


@dataclass
class Part:
    """The packets from `start` to `stop`, which claim one of `count` equal shares of the file's time."""

    start: int
    stop: int
    count: int
    damaged: int = 0  # packets

    def _frames(self, file: BinaryIO) -> Iterator[av.AudioFrame]:
        """A damaged packet gives silence, so that what follows it keeps its time."""
        seconds, last = 0.0, None
        for index, packet in enumerate(islice(packets(file), self.stop)):
            if index < self.start - WARM_UP and not packet.has_sidedata("new_extradata"):  # as joined Ogg files have
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                self.damaged += index >= self.start
                frames = [_silence(last)] if last else []
            for last in frames:
                if index >= self.start:
                    seconds += last.samples / last.sample_rate
                    check_seconds(seconds * self.count)
                    yield last

    def decode(self, file: BinaryIO) -> Decoded:
        with refusing_corrupt():
            return [frame.to_ndarray()[0] for frame in _resampled(self._frames(file))], self.damaged
