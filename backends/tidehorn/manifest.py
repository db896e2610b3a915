"""The description of a built model: manifest.json in the engine's version folder."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tidehorn.errors import RequestError, TidehornError, readable

FORMAT = 1
DRAFT = "draft"

Count = Annotated[int, Field(gt=0, strict=True)]
DeviceName = Literal["cpu", "cuda"]
DtypeName = Literal["float32", "float16", "bfloat16"]
ExecutorName = Literal["tensorrt", "onnxruntime", "torch"]


class Formats(BaseModel):
    """The lossy options that a model was built with."""

    quantize: Literal["int8", "int4", "fp8"] | None = None
    kv_cache: Literal["int8", "fp8"] | None = None
    state_dtype: DtypeName | None = None


class Spread(BaseModel):
    """How a model is divided among devices."""

    tp: Count = 1
    pp: Count = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp


class Limits(BaseModel):
    max_batch_size: int
    max_input_length: int
    max_sequence_length: int
    max_step_tokens: int
    page_size: int
    max_beam_width: int
    max_queue_size: int = 2048  # requests before preprocessing, and again in the engine
    memory_budget: int | None  # bytes for weights and pools; None leaves the pools half of what is free


class Speech(BaseModel):
    """What decoding needs to know of a Whisper checkpoint beyond its tokenizer."""

    multilingual: bool
    language_names: dict[str, str]  # "german": "de"
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    alignment_heads: list[tuple[int, int]]  # layer, head


class Text(BaseModel):
    """What serving needs to know of a text model beyond its tokenizer."""

    end_tokens: list[int]
    chatglm_version: int | None = None  # set if the tokenizer and the chat format are ChatGLM's
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # "bos_token": "<s>"


class Manifest(Spread):
    format: int = FORMAT
    name: str
    source: str
    family: str
    device: DeviceName
    dtype: DtypeName
    formats: Formats = Formats()
    vocab_size: int
    limits: Limits
    streaming: bool
    executors: dict[str, dict[int, ExecutorName]]  # by block, then by bucket
    weight_files: list[str]
    adapters: list[str] = []
    draft: str | None = None  # the source of the model in the folder DRAFT
    listing: dict[str, Any] | None = None  # the models.toml entry that this was built from
    speech: Speech | None = None
    text: Text | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        with readable(path := folder / "manifest.json"):
            fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise TidehornError(
                f"{fields['name']} was built in format {fields['format']}, and this release reads up to {FORMAT}. "
                "Upgrade Tidehorn, or build the model again."
            )
        return cls.model_validate(fields)

    def adapter(self, name: str, task: int | None = None) -> int:
        """Counting from 1. A task id is the name of an adapter that is named by a number, else its place, from 0."""
        by_name = {own: number for number, own in enumerate(self.adapters, 1)}
        by_task = {number - 1: number for own, number in by_name.items() if not own.isdecimal()}
        by_task |= {int(own): number for own, number in by_name.items() if own.isdecimal()}
        found = {by_name.get(name) if name else 0, 0 if task is None else by_task.get(task)} - {0}
        if None in found:
            raise RequestError(f"there is no such adapter: this model has {', '.join(self.adapters) or 'none'}")
        if len(found) > 1:
            raise RequestError("lora_name and lora_task_id name different adapters")
        return (found.pop() if found else 0) or 0

    def write(self, folder: Path) -> None:
        (folder / "manifest.json").write_text(self.model_dump_json(indent=1), encoding="utf-8")


def engine_folder(repository: Path, name: str) -> Path:
    """Holds all of a model's data. The other Triton models of the ensemble read theirs from here too."""
    return repository / f"{name}_engine" / "1"


def rank_folder(engine: Path, rank: int) -> Path:
    return engine / f"rank-{rank}" if rank else engine
