"""Calls Triton over gRPC, always as a stream, which models of both kinds take."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from grpc.aio import AioRpcError
from tritonclient.grpc import aio

from tidehorn_client.errors import ServerError
from tidehorn_client.transport import Arrays, Outputs, Transport, outputs_of

# A model's error comes as a response, so a call that ends with one of these was cut off: by a balancer's reset, before
# its request was sent (grpc/grpc#36066), or by a stopping server that had not yet taken it up (grpc/grpc#41785).
CUT_OFF = {"CANCELLED", "INTERNAL", "UNKNOWN"}


class Grpc(Transport):
    library = aio

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            with super().explaining():
                yield
        except AioRpcError as error:
            raise self.failure(error.details(), error.code().name) from error
        except asyncio.CancelledError as error:  # gRPC also raises this for a call that it gives up itself
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self.failure("its connection closed", "CANCELLED") from error

    def failure(self, message: str, status: str = "") -> ServerError:
        if status in CUT_OFF:
            message, status = f"the call to {self.url} was cut off: {message}", "UNAVAILABLE"
        return super().failure(message, status)

    async def call(
        self, model: str, inputs: Arrays, request_id: str = "", binary: bool = False, wanted: Sequence[str] = ()
    ) -> AsyncGenerator[Outputs]:
        async def requests(**request: Any) -> AsyncIterator[dict[str, Any]]:
            yield request

        with self.explaining():
            # The tensors are made out here, because gRPC would report an error inside `requests` as a cancellation.
            # They copy the upload, so nothing keeps them once they are sent.
            outputs = list(map(aio.InferRequestedOutput, wanted))
            responses = self.client.stream_infer(
                requests(model_name=model, request_id=request_id, inputs=self.tensors(inputs), outputs=outputs)
            )
            failure = None
            try:
                # An error is the last response. Cancelling just then can make Triton keep the request for good.
                async for result, error in responses:
                    failure = failure or error
                    if not failure and (names := [each.name for each in result.get_response().outputs]):
                        yield outputs_of(result, names)
            finally:
                responses.cancel()
            if failure:
                raise failure

    async def configs(self) -> list[dict[str, Any]]:
        with self.explaining():
            index = await self.client.get_model_repository_index(as_json=True)
            ready = [entry["name"] for entry in index.get("models", []) if entry.get("state") == "READY"]
            return [(await self.client.get_model_config(name, as_json=True))["config"] for name in ready]
