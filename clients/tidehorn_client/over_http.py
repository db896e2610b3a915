"""Calls Triton over HTTP. That can stream only as JSON, so binary inputs get one response."""

import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import aiohttp
from tritonclient.http import aio

from tidehorn_client.transport import Arrays, Outputs, Transport, outputs_of


class Http(Transport):
    library = aio

    def __init__(self, url: str) -> None:
        super().__init__(url, conn_limit=0, conn_timeout=None)  # long jobs hold their connections

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            with super().explaining():
                yield
        except aiohttp.ClientError as error:
            raise self.failure(f"failed to connect: {error}") from error

    async def call(
        self, model: str, inputs: Arrays, request_id: str = "", binary: bool = False, wanted: Sequence[str] = ()
    ) -> AsyncGenerator[Outputs]:
        with self.explaining():
            if binary:
                result = await self.client.infer(model, self.tensors(inputs), request_id=request_id)
                yield outputs_of(result, [each["name"] for each in result.get_response()["outputs"]])
                return
            body = {name: array.ravel().tolist() for name, array in inputs.items()} | {"id": request_id}
            url = f"{self.url.rstrip('/')}/v2/models/{quote(model, safe='')}/generate_stream"
            endless = aiohttp.ClientTimeout()
            async with aiohttp.request("POST", url, json=body, timeout=endless, read_bufsize=1 << 24) as reply:
                async for line in reply.content:
                    if event := json.loads(line.removeprefix(b"data:").strip() or "{}"):
                        if "error" in event:
                            raise self.failure(event["error"])
                        yield {name: value if isinstance(value, list) else [value] for name, value in event.items()}

    async def configs(self) -> list[dict[str, Any]]:
        with self.explaining():
            index = await self.client.get_model_repository_index()
            return [await self.client.get_model_config(each["name"]) for each in index if each.get("state") == "READY"]
