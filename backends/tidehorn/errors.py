"""Errors whose messages are written for users."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line loads this module, and starts sooner without
    from pydantic import ValidationError

SUPERVISED = "TIDEHORN_SUPERVISED"  # in the environment of a server that is started again when one of its models exits


class TidehornError(Exception):
    """Something that the person running Tidehorn can put right. It is shown without a traceback."""


class RequestError(TidehornError):
    """A fault in one request, which fails that request alone."""


class Unavailable(TidehornError):
    """The request is sound, and may succeed later or on another server."""


class Cancelled(TidehornError):
    def __init__(self) -> None:
        super().__init__("the request was cancelled")


def explain(error: "ValidationError") -> str:
    """One line that names each wrong field and its value."""
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        value = f" (got {problem['input']!r:.60})" if field and problem["type"] != "missing" else ""
        message = "unknown name" if problem["type"] == "extra_forbidden" else problem["msg"]
        problems.append(f"{field}: {message}{value}".replace("Value error, ", "").removeprefix(": "))
    return "; ".join(problems[:5])


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Names the file of a built model that turns out to be missing or damaged."""
    try:
        yield
    except Exception as error:
        if "out of memory" in str(error):
            raise
        raise TidehornError(f"Cannot read {path}: {error!s:.200}. Build the model again.") from error
