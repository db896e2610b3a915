"""One run of tokens being decoded, and the choices that govern it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_END_TOKENS, MAX_BIASES, MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 16, 300, 128, 16


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    temperature: float = 0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    seed: int = 0
    penalties: tuple[float, float, float] = (1, 0, 0)  # repetition, presence, frequency
    bias: tuple[tuple[int, float], ...] = ()  # token, addend
    bad_words: tuple[tuple[int, ...], ...] = ()
    masks: tuple[int, int] | None = None  # rows of the `Masks` table: for the first token, and for the rest
    timestamps: bool = False
    branching: bool = False  # gets `candidates` in place of a token, and keeps its state until it is released


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then each chosen token once the host has read it
    sampling: Sampling
    source: int = 0
    listener: Callable[["Sequence"], bool] | None = None  # is told of each token, and may end the sequence there
    tap: Callable[[str, int, Any], None] | None = None  # is shown each mixer's name, a position, and inputs from there
    parent: "Sequence | None" = None  # whose state it will start from, if that is still there
    log_probs: list[float] = field(default_factory=list)
    logits: list[Any] | None = None  # if a list, it is given the logits [tokens, vocabulary] of the prompt, in runs

    # Set by the scheduler.
    finish_reason: str = ""  # "stop", "length" or "branch", or "error" and "cancelled" when ended from outside
    candidates: list[tuple[int, float]] = field(default_factory=list)  # token and log-probability, likeliest first
    seat: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)  # of the leading pages that others may reuse
    computed: int = 0  # tokens whose state is in the pools, or will be after the steps in flight
    awaited: int = 0  # tokens that steps in flight are choosing
    children: int = 0  # branches that have yet to start

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens) - len(self.log_probs)
        self.final_length = len(self.tokens) + (1 if self.sampling.branching else self.sampling.max_tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def branch(self, token: int, log_prob: float) -> "Sequence":
        self.children += 1
        log_probs = [*self.log_probs, log_prob]
        return Sequence([*self.tokens, token], self.sampling, self.source, parent=self, log_probs=log_probs)
