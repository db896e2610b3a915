"""What the adapters share: reading requests, making responses, and keeping one request's fault from the rest."""

import os
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray
from pydantic import ValidationError

from tidehorn.errors import Cancelled, RequestError, TidehornError, Unavailable, explain
from tidehorn.manifest import engine_folder
from tidehorn.serving.tensors import Stage
from tidehorn.serving.tickets import hand_in

Arrays = dict[str, NDArray[Any]]
FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
KINDS = {  # a stream drops the code, so the message says it too
    RequestError: ("INVALID_ARG", "invalid request: "),
    Unavailable: ("UNAVAILABLE", "unavailable: "),
    Cancelled: ("CANCELLED", ""),
}


def rows(inputs: Arrays) -> list[Arrays]:
    return [dict(zip(inputs, row)) for row in zip(*inputs.values())]


def padded(lists: Sequence[Sequence[float]], count: int, filler: float = 0) -> NDArray[np.float64]:
    """[count, lists / count, longest]."""
    array = np.full((len(lists), max(map(len, lists))), filler, np.float64)
    for target, values in zip(array, lists):
        target[: len(values)] = values
    return array.reshape(count, len(lists) // count, array.shape[1])


def text(name: str, content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not valid UTF-8 (byte {error.start})") from None


def failure(error: BaseException) -> Any:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ValidationError):
        error = RequestError(explain(error))
    if not isinstance(error, TidehornError):
        traceback.print_exception(error)
    code, start = KINDS.get(type(error), ("INTERNAL", ""))
    message = start + (str(error) or type(error).__name__).encode(errors="backslashreplace").decode()
    return triton.InferenceResponse(error=triton.TritonError(message, getattr(triton.TritonError, code)))


class Adapter:
    stage: ClassVar[Stage]

    def initialize(self, args: dict[str, str]) -> None:
        # Triton's Python may take file names to be ASCII. This spelling reaches the same bytes either way.
        own = Path(os.fsdecode(args["model_repository"].encode()))
        self.folder = engine_folder(own.parent, args["model_name"].rpartition("_")[0])
        self.load(args)

    def load(self, args: dict[str, str]) -> None:
        pass

    def read(self, request: Any) -> Arrays:
        """The inputs that were sent, each with a leading dimension of rows."""
        return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}

    def response(self, **outputs: Any) -> Any:
        tensors = []
        for name, value in outputs.items():
            port = self.stage.outputs[name]
            array = np.asarray(value, port.dtype)
            tensors.append(triton.Tensor(name, array[:, None] if array.ndim == 1 and port.dims == (1,) else array))
        return triton.InferenceResponse(tensors)

    def attempt(self, make: Callable[[Any], dict[str, Any]], given: Any) -> Any:
        """A response with the outputs that `make` gives, or with its error."""
        try:
            return self.response(**make(given))
        except Exception as error:
            return failure(error)


class Transform(Adapter):
    """A model that answers each request at once."""

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.attempt(self._transform, request) for request in requests]

    def _transform(self, request: Any) -> dict[str, Any]:
        return self.transform(self.read(request))

    def transform(self, inputs: Arrays) -> dict[str, Any]:
        raise NotImplementedError


class Postprocess(Adapter):
    """Presents each of the engine's results, and tells the engine of clients that have gone.

    Each call to Triton is a round trip between processes, and these set how many pieces a second all streams get.
    So one thread sends, in order, while the next result is read.
    """

    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        self._sending = ThreadPoolExecutor(1)

    def finalize(self) -> None:
        self._sending.shutdown()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = self.read(request)
            ticket, result = (inputs[name].flat[0] for name in ("TICKET", "RESULT"))
            if ticket and request.is_cancelled():
                hand_in(ticket)
            response = self.attempt(partial(self._wanted, request), result) if result else None
            self._sending.submit(request.get_response_sender().send, response, FINAL)

    def _wanted(self, request: Any, result: bytes) -> dict[str, Any]:
        wanted = set(request.requested_output_names())
        return {name: value for name, value in self.present(result, wanted).items() if name in wanted}

    def present(self, result: bytes, wanted: set[str]) -> dict[str, Any]:
        raise NotImplementedError
