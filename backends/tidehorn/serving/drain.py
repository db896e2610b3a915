"""How requests in flight get to finish before Triton is stopped.

Triton cannot see to that: once signalled, it refuses an ensemble's later steps and leaves its streams open. So each
engine holds a line to the launcher. The launcher ends its side to ask, and the engine ends its own when it is empty.
"""

import os
import socket
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from time import monotonic
from uuid import uuid4

GRACE_SECONDS = 10
NAME = "TIDEHORN_DRAIN"  # in Triton's environment: the launcher's abstract socket


def connect() -> socket.socket | None:
    """An engine's line. A stock Triton has no launcher."""
    if NAME not in os.environ:
        return None
    line = socket.socket(socket.AF_UNIX)
    line.connect("\0" + os.environ[NAME])
    line.setblocking(False)
    return line


class Lines:
    """The launcher's ends, which wait in the backlog until they are needed."""

    def __init__(self) -> None:
        self.environment = {NAME: f"tidehorn-{uuid4().hex}"}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind("\0" + self.environment[NAME])
        self._socket.listen(socket.SOMAXCONN)

    def drain(self) -> None:
        deadline, lines = monotonic() + GRACE_SECONDS + 2, []  # time for the errors to go out, too
        with ExitStack() as closing:
            with suppress(BlockingIOError):
                while True:
                    lines.append(closing.enter_context(self._socket.accept()[0]))
                    lines[-1].shutdown(socket.SHUT_WR)
            for line in lines:
                wait([line], deadline - monotonic())

    def close(self) -> None:
        self._socket.close()
