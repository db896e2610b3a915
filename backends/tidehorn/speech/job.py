"""What the three Triton models of a speech ensemble tell each other, as JSON, for each row of a request."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter


class Job(BaseModel, extra="forbid", allow_inf_nan=False):
    length: PositiveInt  # samples, before padding
    windows: list[tuple[NonNegativeInt, PositiveInt]] = []  # the first sample and the end of each
    language: str | None = None  # None detects it
    task: Literal["transcribe", "translate"] = "transcribe"
    timestamps: Literal["none", "segment", "word"] = "none"
    context: list[NonNegativeInt] = []  # text that is taken to have come before
    opening: list[NonNegativeInt] = []  # text that the transcript is taken to have begun with
    min_tokens: NonNegativeInt = 0
    max_tokens: PositiveInt | None = None
    beam_width: PositiveInt = 1
    temperature: float | None = Field(None, ge=0, le=1e4)
    sequential: bool = False
    skip_silence: bool = True
    lora_name: str = ""
    stop: bool = False  # it only cancels the requests with its id
    arrival: float = 0  # at preprocessing, on the machine's monotonic clock


class Word(BaseModel):
    start: float
    end: float
    text: str


class Segment(BaseModel):
    start: float
    end: float
    tokens: list[int]
    words: list[Word] = []
    temperature: float = 0
    avg_logprob: float = 0  # of the window that it came from


class Transcript(BaseModel):
    language: str
    duration: float
    segments: list[Segment] = []
    continued: bool = False  # an earlier response of the stream had text


TRANSCRIPTS = TypeAdapter(list[Transcript])
