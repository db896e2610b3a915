"""One sequence's output, cut into pieces on demand."""

from tidehorn.text.detokenizer import Detokenizer
from tidehorn.text.job import Job, Piece
from tidehorn.text.vocabulary import Vocabulary


class Output:
    """An end token is not part of it, nor is anything after the token that completes a stop word."""

    def __init__(self, job: Job, vocabulary: Vocabulary, end_tokens: tuple[int, ...]) -> None:
        self.job, self.end_tokens = job, end_tokens
        self.text = Detokenizer(vocabulary.spell, job.stop_words, vocabulary.reply_trim if job.chat else "")
        self.echo, self.tokens = job.echo, [] if job.exclude_input_in_output else list(job.tokens)
        self.log_probs: list[float] = []
        self.total, self.count = 0.0, 0

    def catch_up(self, tokens: list[int], log_probs: list[float]) -> None:
        """Reads what is new of a sequence whose `tokens` end with those that have `log_probs`."""
        start, end = len(tokens) - len(log_probs), len(log_probs) - (tokens[-1] in self.end_tokens)
        while self.count < end and not self.text.stopped:
            until = self.count + 1 if self.job.stop_words else end
            new, scores = tokens[start + self.count : start + until], log_probs[self.count : until]
            self.text.push(*new)
            self.tokens += new
            self.log_probs += scores
            self.total, self.count = sum(scores, self.total), until

    def take(self, finish_reason: str = "") -> Piece:
        piece = Piece(
            text=self.echo + self.text.take(last=bool(finish_reason)),
            tokens=self.tokens,
            count=len(self.log_probs),
            log_probs=self.log_probs if self.job.return_log_probs else [],
            cum_log_prob=self.total,
            finish_reason="stop" if self.text.stopped else finish_reason,
        )
        self.echo, self.tokens, self.log_probs = "", [], []
        return piece
