"""Decodes a long file in several processes. Threads would spend their time passing the GIL around, for each packet."""

import os
import pickle
import subprocess
import sys
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from itertools import pairwise
from tempfile import TemporaryFile
from typing import IO

from tidehorn.errors import RequestError
from tidehorn.processes import start_module
from tidehorn.speech import codecs
from tidehorn.speech.codecs import Decoded, Part

FEWEST_PACKETS = 15_000  # in a part: six minutes of MP3, which take as long to decode as a process does to start
MOST_PARTS = min(16, len(os.sched_getaffinity(0)) - 1)  # one part alone can keep two cores busy


def _decode_apart(file: IO[bytes], part: Part) -> Decoded:
    env = {"OPENBLAS_NUM_THREADS": "1"}  # or importing numpy starts a thread for each core
    with start_module(__name__, *part, env=env, stdin=file, stdout=subprocess.PIPE) as process:
        reply, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"a process that decoded the audio ended with status {process.returncode}")
    if isinstance(result := pickle.loads(reply), RequestError):
        raise result
    return result


def decode(content: bytes, times: Sequence[float]) -> list[Decoded]:
    """`times` is from `codecs.packet_times`."""
    count = min(len(times) // FEWEST_PACKETS, MOST_PARTS)
    if count < 2 or not times[-1]:
        return [codecs.decode(BytesIO(content), Part(0, len(times), 1))]
    starts = [bisect_left(times, times[-1] * index / count) for index in range(count)]
    parts = [Part(start, stop, count) for start, stop in pairwise([*starts, len(times)])]
    with TemporaryFile(dir="/dev/shm") as file, ThreadPoolExecutor(count) as threads:
        file.write(content)
        file.flush()
        return list(threads.map(partial(_decode_apart, file), parts))


if __name__ == "__main__":
    with open("/proc/self/fd/0", "rb") as own:  # the descriptor that was given shares its position with the others'
        try:
            pickle.dump(codecs.decode(own, Part(*map(int, sys.argv[1:]))), sys.stdout.buffer, 5)
        except RequestError as error:
            pickle.dump(error, sys.stdout.buffer)
