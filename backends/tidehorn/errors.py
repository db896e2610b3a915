"""Errors whose messages are written for users."""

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


def explain(error: ValidationError) -> str:
    """One line that names each wrong field and its value."""
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        value = f" (got {problem['input']!r:.60})" if field and problem["type"] != "missing" else ""
        message = "unknown name" if problem["type"] == "extra_forbidden" else problem["msg"]
        problems.append(f"{field}: {message}{value}".replace("Value error, ", "").removeprefix(": "))
    return "; ".join(problems[:5])
