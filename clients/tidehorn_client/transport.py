"""What calling Triton has in common over gRPC and HTTP."""

import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tidehorn_client.errors import ServerError

Arrays = dict[str, NDArray[Any]]
Outputs = dict[str, list[Any]]  # flattened, with strings decoded
# How a message starts says more than its status: an error in a stream has none, and a leaving model is NOT_FOUND.
STATUSES = {
    "invalid request": "INVALID_ARGUMENT",
    "unavailable|Exceeds maximum queue size|Server not ready|Server is stopping": "UNAVAILABLE",
    "Request for unknown model: .* (has no available versions|is not at ready state)": "UNAVAILABLE",
    "Request for unknown model": "NOT_FOUND",
    "the request was cancelled": "CANCELLED",
}


def row(value: Any, dtype: Any = object) -> NDArray[Any]:
    """A scalar or a list as a batch of one row."""
    return np.asarray(value, dtype).reshape(1, -1)


def outputs_of(result: Any, names: list[str]) -> Outputs:
    flat = {name: result.as_numpy(name).ravel().tolist() for name in names}
    return {name: [each.decode() if isinstance(each, bytes) else each for each in flat[name]] for name in names}


class Transport:
    """Make and use it inside one event loop."""

    library: ClassVar[Any]  # tritonclient's module for the protocol

    def __init__(self, url: str, **options: Any) -> None:
        scheme, _, address = url.rstrip("/").rpartition("://")
        self.url, self.client = url, self.library.InferenceServerClient(address, ssl=scheme.endswith("s"), **options)

    def call(
        self, model: str, inputs: Arrays, request_id: str = "", binary: bool = False, wanted: Sequence[str] = ()
    ) -> AsyncGenerator[Outputs]:
        """Each response, with at least the outputs that are `wanted`, or else all. `binary` inputs are not text."""
        raise NotImplementedError

    async def configs(self) -> list[dict[str, Any]]:
        """Of each model that is ready."""
        raise NotImplementedError

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise self.failure(error.message(), str(error.status()).removeprefix("StatusCode.")) from error

    def failure(self, message: str, status: str = "") -> ServerError:
        if "failed to connect" in message:
            advice = "Is `tidehorn serve` running? By default its gRPC is HOST:8001, and its HTTP http://HOST:8000."
            return ServerError(f"cannot reach a server at {self.url}. {advice} ({message:.120})", "UNAVAILABLE")
        cause = re.sub(r"^(in ensemble '[^']*', )?(\[request id: [^]]*] )?", "", message)
        given = status if status in StatusCode.__members__ else "INTERNAL"
        return ServerError(message, next((own for start, own in STATUSES.items() if re.match(start, cause)), given))

    def tensors(self, inputs: Arrays) -> list[Any]:
        make = self.library.InferInput
        return [
            make(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in inputs.items()
        ]
