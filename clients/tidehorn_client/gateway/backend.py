"""What the routes share: the Triton server's models, and giving up when a caller has gone."""

import asyncio
from collections.abc import Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request

from tidehorn_client.client import AsyncClient
from tidehorn_client.gateway.problems import Problem


class Backend:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.client: AsyncClient = request.app.state.client

    async def find(self, kind: str, given: str) -> tuple[str, str | None]:
        """A model and its adapter, from NAME or NAME:ADAPTER. OpenAI's "whisper-1" means the only speech model."""
        name, _, adapter = given.partition(":")
        for fresh in False, True:
            names = await self.client.names(kind, fresh)
            if name in names or (name == "whisper-1" and kind == "speech" and len(names) == 1):
                return name if name in names else names[0], adapter or None
        raise Problem(
            404,
            f"there is no {kind} model {name!r:.80}; there is {', '.join(names) or 'none'}",
            "model",
            "model_not_found",
        )

    async def attended[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Cancels the work if the caller disconnects. Once the body is read, that is the only message left."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise Problem(499, "the caller has gone")
            return working.result()
        finally:
            working.cancel()
            leaving.cancel()


Served = Annotated[Backend, Depends()]
