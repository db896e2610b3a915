"""/v1/audio/transcriptions and /v1/audio/translations."""

import zlib
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel, Field

from tidehorn_client.formats import FORMATS
from tidehorn_client.gateway.backend import Served
from tidehorn_client.gateway.problems import Problem
from tidehorn_client.results import Segment, Transcript

router = APIRouter(prefix="/v1/audio")
TASKS: dict[str, Literal["transcribe", "translate"]] = {"transcriptions": "transcribe", "translations": "translate"}


class Upload(BaseModel):
    file: UploadFile
    model: str
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    granularities: list[Literal["word", "segment"]] = Field([], alias="timestamp_granularities[]")
    stream: bool = False


def _segment(index: int, segment: Segment) -> dict[str, Any]:
    text, fields = segment.text.encode(), asdict(segment)
    del fields["words"]
    return fields | {"id": index, "seek": 0, "compression_ratio": len(text) / len(zlib.compress(text))}


def _verbose(transcript: Transcript, task: str, words: bool) -> dict[str, Any]:
    body = asdict(transcript) | {"task": task, "segments": [_segment(*each) for each in enumerate(transcript.segments)]}
    timed = (word for segment in transcript.segments for word in segment.words)
    return body | (
        {"words": [{"word": w.text.strip(), "start": w.start, "end": w.end} for w in timed]} if words else {}
    )


@router.post("/{route}")
async def transcribe(route: str, upload: Annotated[Upload, Form()], backend: Served) -> Response:
    if route not in TASKS:
        raise Problem(404, "Not Found")
    kind, words = upload.response_format, "word" in upload.granularities
    if upload.stream:
        raise Problem(400, "transcripts are not streamed here", "stream")
    if upload.granularities and kind != "verbose_json":
        raise Problem(400, "timestamp_granularities needs the response_format verbose_json", "timestamp_granularities")
    model, adapter = await backend.find("speech", upload.model)
    work = backend.client.transcribe(
        await upload.file.read(), model, lora_name=adapter, task=TASKS[route], language=upload.language,
        prompt=upload.prompt, temperature=upload.temperature or None,  # 0 lets a bad window be tried again, hotter
        timestamps="word" if words else "none" if kind in ("json", "text") else "segment",
    )  # fmt: skip
    transcript = await backend.attended(work)
    if kind == "verbose_json":
        return JSONResponse(_verbose(transcript, TASKS[route], words))
    if kind == "json":
        return JSONResponse({"text": transcript.text, "usage": {"type": "duration", "seconds": transcript.duration}})
    return PlainTextResponse(FORMATS["txt" if kind == "text" else kind](transcript))
