"""/v1/completions and /v1/chat/completions."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tidehorn_client.client import Prompt
from tidehorn_client.errors import ServerError
from tidehorn_client.gateway.backend import Backend, Served
from tidehorn_client.gateway.problems import Problem
from tidehorn_client.gateway.requests import ChatRequest, CompletionRequest, Request
from tidehorn_client.results import Completion

router = APIRouter(prefix="/v1")
MAX_CHOICES = 256


class Answer:
    def __init__(self, request: Request, backend: Backend) -> None:
        self.request, self.backend, self.chat = request, backend, isinstance(request, ChatRequest)
        self.prompts = [prompt for prompt in request.prompts() for _ in range(request.n)]  # one for each choice
        if len(self.prompts) > MAX_CHOICES:
            raise Problem(400, f"the prompts times n must be at most {MAX_CHOICES}", "n")
        kind = "text_completion" if not self.chat else "chat.completion" + ".chunk" * request.stream
        name = f"{'chat' * self.chat}cmpl-{uuid4().hex}"
        self.head = {"id": name, "object": kind, "created": int(time.time()), "model": request.model}
        self.read: dict[int, int] = {}  # prompt tokens, for each choice that has begun
        self.written = 0

    async def choices(self) -> AsyncGenerator[dict[str, Any]]:
        """Every choice's pieces, as they come."""
        request, client = self.request, self.backend.client
        model, adapter = await self.backend.find("text", request.model)
        pieces: asyncio.Queue[tuple[int, Completion] | Exception] = asyncio.Queue()

        async def write(index: int, prompt: Prompt) -> None:
            options = request.options(index % request.n)
            options["lora_name"] = adapter
            try:
                if not request.stream:
                    return pieces.put_nowait((index, await client.generate(prompt, model, **options)))
                async for piece in client.stream(prompt, model, **options):
                    pieces.put_nowait((index, piece))
            except Exception as error:
                pieces.put_nowait(error)

        tasks = [asyncio.create_task(write(*each)) for each in enumerate(self.prompts)]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(item := await pieces.get(), Exception):
                    raise item
                unfinished -= bool(item[1].finish_reason)
                yield self._choice(*item)
        finally:
            for task in tasks * bool(unfinished):
                task.cancel()

    def _choice(self, index: int, piece: Completion) -> dict[str, Any]:
        first = index not in self.read
        self.read[index] = piece.input_tokens
        self.written += piece.output_tokens
        choice = {"index": index, "finish_reason": piece.finish_reason or None, "logprobs": None}
        if isinstance(self.request, CompletionRequest):
            return choice | {"text": str(self.prompts[index]) * (first and self.request.echo) + piece.text}
        message = {"content": piece.text} | ({"role": "assistant"} if first else {})
        return choice | {"delta" if self.request.stream else "message": message}

    def usage(self) -> dict[str, int]:
        read = sum(count for index, count in self.read.items() if index % self.request.n == 0)
        return {"prompt_tokens": read, "completion_tokens": self.written, "total_tokens": read + self.written}

    async def whole(self) -> Response:
        choices = sorted([choice async for choice in self.choices()], key=lambda choice: choice["index"])
        return JSONResponse(self.head | {"choices": choices, "usage": self.usage()})

    async def stream(self) -> Response:
        """The first piece comes before the headers, so that a request that is refused gets its status."""
        choices = self.choices()
        return StreamingResponse(self._events(await anext(choices), choices), media_type="text/event-stream")

    async def _events(self, first: dict[str, Any], rest: AsyncGenerator[dict[str, Any]]) -> AsyncGenerator[str]:
        def event(body: dict[str, Any]) -> str:
            return f"data: {json.dumps(body)}\n\n"

        async with aclosing(rest):
            try:
                yield event(self.head | {"choices": [first]})
                async for choice in rest:
                    yield event(self.head | {"choices": [choice]})
            except ServerError as error:
                yield event(Problem.of(error).body())
                return
        if self.request.stream_options.include_usage:
            yield event(self.head | {"choices": [], "usage": self.usage()})
        yield "data: [DONE]\n\n"

    async def respond(self) -> Response:
        return await self.backend.attended(self.stream() if self.request.stream else self.whole())


@router.post("/completions")
async def complete(request: CompletionRequest, backend: Served) -> Response:
    return await Answer(request, backend).respond()


@router.post("/chat/completions")
async def chat(request: ChatRequest, backend: Served) -> Response:
    return await Answer(request, backend).respond()
