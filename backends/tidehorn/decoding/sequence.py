"""One run of tokens being decoded, and the choices that govern it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tidehorn.decoding.guides import Guide
    from tidehorn.device import Download

MAX_END_TOKENS, MAX_BIASES, MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 16, 300, 128, 16
MAX_DRAFT = 15  # tokens
GuideType = Literal["json", "json_schema", "regex", "ebnf_grammar"]
# Is shown a named mixer's work on a run of the prompt: its name, the run's position, its first input and its output.
PromptTap = Callable[[str, int, Any, Any], None]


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
    ranked: bool = True  # without it, a branching sequence gets only `picks`
    adapter: int = 0  # counting from 1
    salt: bytes = b""  # names whatever shapes its state besides the tokens and the adapter
    context_logits: bool = False
    generation_logits: bool = False


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then each chosen token once the host has read it; virtual ones are negative
    sampling: Sampling
    source: int = 0
    listener: Callable[["Sequence"], bool] | None = None  # is told of each token, and may end the sequence there
    tap: PromptTap | None = None
    parent: "Sequence | None" = None  # whose state it will start from, if that is still there
    log_probs: list[float] = field(default_factory=list)
    guide: "Guide | None" = None
    drafted: int = 0  # how many of its last tokens are guesses, each of whose places gets a pick too
    logits: "dict[int, Download]" = field(default_factory=dict)  # [tokens, vocabulary], by their first position

    # Set by the scheduler.
    finish_reason: str = ""  # "stop", "length" or "branch", or "error" and "cancelled" when ended from outside
    candidates: list[float] = field(default_factory=list)  # token, log-probability, and so on, likeliest first
    picks: dict[int, tuple[int, float]] = field(default_factory=dict)  # the choice for each place, if it branches
    seat: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)  # of the leading pages that others may reuse
    computed: int = 0  # tokens whose state is in the pools, or will be after the steps in flight
    awaited: int = 0  # tokens that steps in flight are choosing
    children: int = 0  # branches that have yet to start

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens) - len(self.log_probs)
        self.final_length = len(self.tokens) + (1 if self.sampling.branching else self.sampling.max_tokens)
        self.is_branch = self.parent is not None
        # Whether the runner has more to do for it than replay its graphs.
        self.special = bool(self.tap or self.guide or self.sampling.context_logits or self.sampling.generation_logits)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def add(self, token: int, log_prob: float) -> str:
        """Gives the reason to finish, if there now is one."""
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if token in self.sampling.end_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.final_length else ""

    def branch(self, tokens: list[int], log_prob: float = 0, drafted: int = 0, **changes: Any) -> "Sequence":
        """`changes` are to its sampling."""
        self.children += 1
        return Sequence(
            self.tokens + tokens, replace(self.sampling, **changes) if changes else self.sampling, self.source,
            tap=self.tap, parent=self, log_probs=self.log_probs + [log_prob] * len(tokens),
            guide=self.guide and self.guide.copy(), drafted=drafted, logits=self.logits.copy(),
        )  # fmt: skip
