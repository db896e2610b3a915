"""What the three Triton models of a text ensemble tell each other, as JSON. Fields are named as the inputs are."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from tidehorn.decoding.sequence import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_BIASES, MAX_DRAFT, GuideType

BadWord = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=MAX_BAD_WORD_TOKENS)]


class Job(BaseModel, extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"):
    """One row of a request."""

    tokens: list[NonNegativeInt] = []
    stop: bool = False  # it only cancels the requests with its id
    chat: bool = False
    echo: str = ""  # what the output starts with
    exclude_input_in_output: bool = True
    stream: bool = False
    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = Field(0, validation_alias=AliasChoices("min_tokens", "min_length"))
    stop_words: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=64)
    bad_words: list[BadWord] = Field([], max_length=MAX_BAD_WORDS)
    embedding_bias: dict[NonNegativeInt, Annotated[float, Field(le=1e9)]] = Field({}, max_length=MAX_BIASES)
    end_id: int | None = Field(None, ge=-1)
    pad_id: int = 0
    seed: NonNegativeInt | None = Field(None, validation_alias=AliasChoices("seed", "random_seed"))
    temperature: float | None = Field(None, ge=0, le=1e4)
    top_k: NonNegativeInt = 0
    top_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=1e-4, le=1e4)
    presence_penalty: float = Field(0, ge=-1e4, le=1e4)
    frequency_penalty: float = Field(0, ge=-1e4, le=1e4)
    beam_width: PositiveInt = 1
    length_penalty: float = Field(1, ge=-10, le=10)
    num_return_sequences: PositiveInt | None = None
    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    lora_name: str = ""
    lora_task_id: NonNegativeInt | None = None
    virtual_tokens: NonNegativeInt = 0  # their ids follow the vocabulary's
    prompt_embedding_table: bytes = b""  # FP16 [virtual tokens, width]
    guided_decoding_guide_type: Literal[""] | GuideType = ""
    guided_decoding_guide: str = Field("", max_length=1 << 18)
    num_draft_tokens: int | None = Field(None, ge=0, le=MAX_DRAFT)
    drafts: list[Annotated[list[NonNegativeInt], Field(max_length=1 << 15)]] = Field([], max_length=8)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if 1 < self.beam_width < self.sequences:
            raise ValueError(f"num_return_sequences ({self.sequences}) is more than beam_width ({self.beam_width})")
        if self.beam_width > 1 and (self.num_draft_tokens or self.drafts):
            raise ValueError("beam_width cannot go with num_draft_tokens or draft_input_ids")
        kind = self.guided_decoding_guide_type
        if kind != "json" and bool(kind) != bool(self.guided_decoding_guide):
            raise ValueError("guided_decoding_guide and guided_decoding_guide_type go together")
        if kind and self.end_id == -1:
            raise ValueError("a guide needs an end token, so end_id cannot be -1")
        return self

    @property
    def sequences(self) -> int:
        return self.num_return_sequences or self.beam_width


class Piece(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """What one sequence has added since its last piece."""

    text: str = ""
    tokens: list[int] = []  # with the prompt, if that was asked for
    count: int = 0  # of generated tokens
    log_probs: list[float] = []  # of those, if they were asked for
    cum_log_prob: float = 0  # of the whole output so far
    finish_reason: str = ""
    vocab_size: int = 0  # set with the logits, which come in the last piece, as FP32 [tokens, vocab_size]
    context_logits: bytes = b""
    generation_logits: bytes = b""


class Update(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """One response."""

    input_tokens: list[int]  # for each row
    pieces: list[Piece]  # for each sequence of each row
