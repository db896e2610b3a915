"""OpenAI's requests for text, as Tidehorn's prompts and options."""

import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from tidehorn_client.client import Prompt, TextOptions

Count = Annotated[int, Field(ge=1, lt=2**31)]
UNSUPPORTED = "tools", "functions", "logit_bias", "logprobs", "top_logprobs", "suffix", "audio"


class Schema(BaseModel):
    body: dict[str, Any] = Field({"type": "object"}, alias="schema")


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema = Schema.model_validate({})


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel, allow_inf_nan=False):
    model: str
    max_tokens: Count | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    stop: list[str] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Format = Format(type="text")
    # Beyond OpenAI's, under the names that other servers and load testers use.
    top_k: int = Field(0, ge=0, lt=2**31)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    repetition_penalty: float = 1
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _given(cls, body: Any) -> Any:
        """Null is unset. What would change the answer, and is not implemented, is refused rather than ignored."""
        if not isinstance(body, dict):
            return body
        if used := [name for name in UNSUPPORTED if body.get(name)]:
            raise ValueError(f"{used[0]} is not supported")
        return {name: value for name, value in body.items() if value is not None}

    @field_validator("stop", "prompt", mode="before", check_fields=False)
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self, number: int) -> TextOptions:
        """For a prompt's nth choice."""
        options = TextOptions(
            max_tokens=self.max_tokens, min_tokens=self.min_tokens, stop_words=self.stop,
            temperature=self.temperature if self.top_p else 0, top_p=self.top_p, top_k=self.top_k,
            presence_penalty=self.presence_penalty, frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty, end_id=-1 if self.ignore_eos else None,
            seed=None if self.seed is None else (self.seed + number) % 2**63,
        )  # fmt: skip
        if self.response_format.type != "text":
            options["guided_decoding_guide_type"] = "json_schema"
            options["guided_decoding_guide"] = json.dumps(self.response_format.json_schema.body)
        return options


class CompletionRequest(Request):
    prompt: list[str] = Field(min_length=1, max_length=128)
    max_tokens: Count | None = 16
    echo: bool = False

    def prompts(self) -> list[Prompt]:
        return list(self.prompt)


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)

    def prompts(self) -> list[Prompt]:
        turns: list[Any] = [
            {"role": each.role.replace("developer", "system"), "content": each.content or ""} for each in self.messages
        ]
        return [turns]
