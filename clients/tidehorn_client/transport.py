"""One way to call Triton, over either of its protocols."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import quote

import numpy as np
from grpc import StatusCode
from grpc.aio import AioRpcError
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tidehorn_client.errors import ServerError

Arrays = dict[str, NDArray[Any]]
Outputs = dict[str, list[Any]]  # flattened, with strings decoded
# An error in a stream has no status, so that is read from how its message starts.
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


def _outputs(result: Any) -> Outputs:
    response = result.get_response()
    names = (
        [each["name"] for each in response["outputs"]]
        if isinstance(response, dict)
        else [each.name for each in response.outputs]
    )
    flat = {name: result.as_numpy(name).ravel().tolist() for name in names}
    return {name: [each.decode() if isinstance(each, bytes) else each for each in flat[name]] for name in names}


class Transport:
    """Make and use it inside one event loop."""

    def __init__(self, url: str) -> None:
        scheme, _, address = url.rstrip("/").rpartition("://")
        if scheme not in ("", "grpc", "grpcs", "http", "https"):
            raise ServerError(f"{url} is neither HOST:PORT nor a grpc, grpcs, http or https URL")
        self.url, self.http = url, scheme.startswith("http")
        self._library = import_module("tritonclient.http.aio" if self.http else "tritonclient.grpc.aio")
        self._aiohttp: Any = import_module("aiohttp") if self.http else None  # it is slow to load
        self._unreachable = getattr(self._aiohttp, "ClientError", ConnectionError)
        options = {"conn_limit": 0, "conn_timeout": None} if self.http else {}  # long jobs hold their connections
        self._client = self._library.InferenceServerClient(address, ssl=scheme.endswith("s"), **options)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise self._failure(error.message(), str(error.status()).removeprefix("StatusCode.")) from error
        except AioRpcError as error:
            raise self._failure(error.details(), error.code().name) from error
        except self._unreachable as error:
            raise self._failure(f"failed to connect: {error}") from error

    def _failure(self, message: str, status: str = "") -> ServerError:
        if "failed to connect" in message:
            advice = "Is `tidehorn serve` running? By default its gRPC is HOST:8001, and its HTTP http://HOST:8000."
            return ServerError(f"cannot reach a server at {self.url}. {advice} ({message:.120})", "UNAVAILABLE")
        cause = re.sub(r"^(in ensemble '[^']*', )?(\[request id: [^]]*] )?", "", message)
        said = next((own for start, own in STATUSES.items() if re.match(start, cause)), "INTERNAL")
        return ServerError(message, status if status in StatusCode.__members__ else said)

    def _tensors(self, inputs: Arrays) -> list[Any]:
        make = self._library.InferInput
        return [
            make(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in inputs.items()
        ]

    async def call(
        self, model: str, inputs: Arrays, request_id: str = "", binary: bool = False, wanted: Sequence[str] = ()
    ) -> AsyncGenerator[Outputs]:
        """Each response, with at least the outputs that are `wanted`, or else all.

        HTTP can stream only as JSON, so `binary` inputs get one response there.
        """
        with self._explaining():
            if self.http and binary:
                yield _outputs(await self._client.infer(model, self._tensors(inputs), request_id=request_id))
                return
            given = model, inputs, request_id
            async with aclosing(self._events(*given) if self.http else self._messages(*given, wanted)) as responses:
                async for outputs in responses:
                    yield outputs

    async def _messages(
        self, model: str, inputs: Arrays, request_id: str, wanted: Sequence[str]
    ) -> AsyncGenerator[Outputs]:
        # Made here, because gRPC would report an error inside `requests` as a cancellation.
        request = {"model_name": model, "inputs": self._tensors(inputs), "request_id": request_id}
        request["outputs"] = list(map(self._library.InferRequestedOutput, wanted))

        async def requests() -> AsyncIterator[dict[str, Any]]:
            yield request

        responses, failure = self._client.stream_infer(requests()), None
        try:
            # An error is the last response. Cancelling the stream just then can make Triton keep the request for good.
            async for result, error in responses:
                failure = failure or error
                if not failure and (outputs := _outputs(result)):
                    yield outputs
        finally:
            responses.cancel()
        if failure:
            raise failure

    async def _events(self, model: str, inputs: Arrays, request_id: str) -> AsyncGenerator[Outputs]:
        body = {name: array.ravel().tolist() for name, array in inputs.items()} | {"id": request_id}
        url = f"{self.url.rstrip('/')}/v2/models/{quote(model, safe='')}/generate_stream"
        endless = self._aiohttp.ClientTimeout()
        async with self._aiohttp.request("POST", url, json=body, timeout=endless, read_bufsize=1 << 24) as reply:
            async for line in reply.content:
                if event := json.loads(line.removeprefix(b"data:").strip() or "{}"):
                    if "error" in event:
                        raise self._failure(event["error"])
                    yield {name: value if isinstance(value, list) else [value] for name, value in event.items()}

    async def ensembles(self) -> dict[str, dict[str, Any]]:
        """The config of each ensemble that is ready."""
        as_json = {} if self.http else {"as_json": True}
        configs = {}
        with self._explaining():
            index = await self._client.get_model_repository_index(**as_json)
            for entry in index if self.http else index.get("models", []):
                if entry.get("state") == "READY":
                    config = await self._client.get_model_config(entry["name"], **as_json)
                    configs[entry["name"]] = config if self.http else config["config"]
        return {name: config for name, config in configs.items() if config.get("platform") == "ensemble"}

    async def close(self) -> None:
        await self._client.close()
