"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.staticfiles import StaticFiles

from tidehorn_client.client import AsyncClient
from tidehorn_client.gateway import audio, text
from tidehorn_client.gateway.backend import Served
from tidehorn_client.gateway.problems import Doorman, Problem, explain_errors

router = APIRouter(prefix="/v1/models")


@router.get("")
async def list_models(backend: Served) -> dict[str, Any]:
    kinds = await backend.client.models(fresh=True)
    shared = {"object": "model", "created": 0, "owned_by": "tidehorn"}
    return {"object": "list", "data": [shared | {"id": name, "kind": kind} for name, kind in sorted(kinds.items())]}


@router.get("/{name}")
async def get_model(name: str, backend: Served) -> dict[str, Any]:
    for model in (await list_models(backend))["data"]:
        if model["id"] == name:
            return model
    raise Problem(404, f"there is no model {name!r:.80}", "model", "model_not_found")


def make_app(url: str, api_key: str | None = None) -> FastAPI:
    """`url` is Triton's, for gRPC."""

    @asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncClient(url) as app.state.client:
            yield

    app = FastAPI(lifespan=connected, openapi_url=None)
    for routes in router, audio.router, text.router:
        app.include_router(routes)
    app.mount("/", StaticFiles(packages=[(__package__, "page")], html=True))
    app.add_middleware(Doorman, api_key=api_key)
    explain_errors(app)
    return app
