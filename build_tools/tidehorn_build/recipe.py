"""What to build: the flags of `tidehorn build`, and equally an entry of models.toml."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, StrictBool, ValidationError, field_validator, model_validator

from tidehorn.errors import TidehornError, explain
from tidehorn.manifest import Count, DeviceName, DtypeName, ExecutorName, Formats, Spread


class Recipe(Formats, Spread, extra="forbid"):
    """A limit that is left out gets a default that suits the model and the device."""

    model: str = Field(min_length=1)
    device: Literal["auto"] | DeviceName = "auto"
    dtype: Literal["auto"] | DtypeName = "auto"
    executor: Literal["auto"] | ExecutorName = "auto"
    streaming: StrictBool | None = None
    tokenizer: str | None = Field(None, min_length=1)
    chatglm_version: Literal[2, 3] | None = None
    lora: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], Annotated[str, Field(min_length=1)]] = Field({})
    draft: str | None = Field(None, min_length=1)
    attention_window: list[Annotated[int, Field(ge=0, strict=True)]] = Field([])
    sink_tokens: int = Field(0, ge=0, le=16, strict=True)
    max_batch_size: Count | None = None
    max_input_length: Count | None = None
    max_sequence_length: Count | None = None
    max_step_tokens: Count | None = None
    page_size: Count | None = None
    max_beam_width: Count | None = None
    max_queue_size: Count | None = None
    memory_budget: Annotated[ByteSize, Field(gt=0)] | None = None

    @field_validator("attention_window", mode="before")
    @classmethod
    def _one_for_all(cls, windows: Any) -> Any:
        return windows if isinstance(windows, list) else [windows]

    @model_validator(mode="after")
    def _sinks_have_windows(self) -> Self:
        if self.sink_tokens and not any(self.attention_window):
            raise ValueError("sink_tokens needs an attention_window")
        return self

    @classmethod
    def of(cls, fields: Any, where: str) -> "Recipe":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise TidehornError(f"{where}: {explain(error)}") from None

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "Recipe":
        entries = flags.get("lora", ())
        lora = dict(entry.partition("=")[::2] for entry in entries)
        if len(lora) < len(entries) or not all(lora.values()):
            raise TidehornError("Each --lora must be NAME=PATH, with a name of its own.")
        fields = flags | {"lora": lora, "attention_window": list(flags.get("attention_window", ()))}
        return cls.of(fields, "Wrong option")


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's that belong in a recipe, and were set."""
    return {key: flags[key] for key in Recipe.model_fields if flags[key] not in (None, ())}


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name) or name.endswith(
        ("_preprocess", "_engine", "_postprocess")
    ):
        raise TidehornError(
            f"{name!r} cannot name a model: use letters, digits, '.', '_' and '-', "
            "and do not end with _preprocess, _engine or _postprocess"
        )


def read_listing(repository: Path) -> dict[str, Recipe]:
    """The entries of the repository's models.toml, by name."""
    path = repository / "models.toml"
    if not path.exists():
        return {}
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise TidehornError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise TidehornError(f"{path}: {error}") from None
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise TidehornError(f"{path}: `{name}` must come under a model's heading, such as [whisper]")
        check_name(name)
    return {name: Recipe.of(entry, f"{path}, [{name}]") for name, entry in entries.items()}
