"""The client's one exception."""


class ServerError(Exception):
    """The server could not be reached, or it refused or failed a request."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status  # gRPC's name for it, such as INVALID_ARGUMENT, or UNAVAILABLE if a retry may help
