"""NAME_preprocess for text: checks a request and tokenizes it."""

from time import monotonic
from typing import Any

from tidehorn.errors import RequestError
from tidehorn.manifest import Manifest
from tidehorn.serving.adapter import Arrays, Transform, rows
from tidehorn.serving.tensors import TEXT
from tidehorn.serving.text_options import options, strings
from tidehorn.text.chat import parse_messages
from tidehorn.text.job import Job
from tidehorn.text.vocabulary import Vocabulary


class TritonPythonModel(Transform):
    stage = TEXT.preprocess

    def load(self, args: dict[str, str]) -> None:
        self.vocabulary = Vocabulary.open(self.folder)
        manifest = Manifest.read(self.folder)
        self.most_tokens, self.vocab_size = manifest.limits.max_input_length, manifest.vocab_size
        self.most_bytes = self.most_tokens * max(map(len, self.vocabulary.spellings))

    def transform(self, inputs: Arrays) -> dict[str, Any]:
        arrival = monotonic()  # one clock for all of a machine's processes
        jobs = [Job(stop=True) if any(row.get("stop", ())) else self._prepare(row) for row in rows(inputs)]
        return {
            "JOB": [job.model_dump_json(exclude_defaults=True).encode() for job in jobs],
            "ARRIVAL": [arrival] * len(jobs),
        }

    def _prepare(self, row: Arrays) -> Job:
        for name in "text_input", "messages", "bad_words", "embedding_bias_words":
            if (size := sum(map(len, row.get(name, ())))) > self.most_bytes:
                raise RequestError(f"{name} has {size} bytes, too many for the limit of {self.most_tokens} tokens")
        prompt, messages = ("".join(strings(row, name)) for name in ("text_input", "messages"))
        if bool(prompt) == bool(messages):
            raise RequestError("send exactly one of text_input and messages, and not empty")
        vocabulary, fields = self.vocabulary, options(row)
        tokens = vocabulary.chat(parse_messages(messages)) if messages else vocabulary.prompt(prompt)
        if not fields.get("exclude_input_in_output", True):
            fields["echo"] = prompt or b"".join(vocabulary.spell(token) for token in tokens).decode(errors="replace")
        tokens = [*range(self.vocab_size, self.vocab_size + fields.get("virtual_tokens", 0)), *tokens]
        # A word is other tokens after a space than at the start of a line.
        forms = (form for word in strings(row, "bad_words") if word for form in (word, " " + word.lstrip(" ")))
        return Job(
            tokens=tokens,
            chat=bool(messages),
            stop_words=[word for word in strings(row, "stop_words") if word],
            bad_words=list({tuple(vocabulary.encode(form)) for form in forms} - {()}),
            embedding_bias=self._bias(row),
            **fields,
        )

    def _bias(self, row: Arrays) -> dict[int, float]:
        words, weights = strings(row, "embedding_bias_words"), row.get("embedding_bias_weights", ())
        if any(words) and len(words) != len(weights):
            raise RequestError(f"there are {len(words)} embedding_bias_words and {len(weights)} embedding_bias_weights")
        return {token: float(weight) for word, weight in zip(words, weights) for token in self.vocabulary.encode(word)}
