"""Generates text with a loaded model."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import chain
from time import monotonic

from tidehorn.decoding.beams import beam_search
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.drafts import Repeats, model_drafts
from tidehorn.decoding.guides import Guides
from tidehorn.decoding.rules import BadWords, Bias, MinTokens, Penalties, Rule
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.decoding.speculation import speculate
from tidehorn.device import Download
from tidehorn.errors import RequestError
from tidehorn.network import Network
from tidehorn.program import Call
from tidehorn.tally import Tally
from tidehorn.text import logits
from tidehorn.text.job import Job, Piece
from tidehorn.text.output import Output
from tidehorn.text.virtual import embed_virtual
from tidehorn.text.vocabulary import Vocabulary

USUAL_DRAFT = 4  # tokens


def _pause(streams: int) -> float:
    """Seconds between a stream's pieces. Triton's Python models pass on about 1,500 a second in all, and the more
    streams there are, the more of that their first and last pieces take."""
    return 0.05 * (streams / 64) ** 1.25


class TextEngine:
    def __init__(self, network: Network) -> None:
        self.manifest = network.manifest
        assert self.manifest.text
        self.end_tokens = self.manifest.text.end_tokens
        self.vocabulary = Vocabulary.open(network.folder)
        spellings = list(map(self.vocabulary.spell, range(self.manifest.vocab_size)))
        self.guides = Guides(spellings, self.end_tokens) if self.end_tokens else None
        rules: list[Rule] = [Penalties(), Bias(), BadWords(), MinTokens()]
        self.decoder, self.drafter = Decoder(network, rules), network.draft and Decoder(network.draft, rules)
        self.tally, self._streams = Tally(), 0

    async def generate(self, job: Job, emit: Callable[[int, Piece], None] | None = None) -> list[Piece]:
        """Each sequence's last piece. If there is an `emit`, it gets the earlier ones, with their sequence's index."""
        root = await self._root(job)
        if job.beam_width > 1:
            return await self._search(job, root)
        async with asyncio.TaskGroup() as group:
            draws = [
                group.create_task(self._draw(job, root, n, emit and partial(emit, n))) for n in range(job.sequences)
            ]
        return [draw.result() for draw in draws]

    def check_logits(self, jobs: list[Job]) -> None:
        """For the rows of a request, whose logits are padded to the longest."""
        prompt = max(len(job.tokens) * job.return_context_logits for job in jobs)
        output = max(
            (job.max_tokens or self.decoder.max_length)
            * job.return_generation_logits
            * max(job.sequences, job.beam_width)
            for job in jobs
        )
        if (size := len(jobs) * (prompt + output) * self.manifest.vocab_size * 4) > logits.MOST_BYTES:
            raise RequestError(
                f"the logits could take {size >> 20} MiB, and the limit is {logits.MOST_BYTES >> 20}: "
                "lower max_tokens, or send a shorter prompt"
            )

    async def _root(self, job: Job) -> Sequence:
        sampling, size, runner = self._sampling(job), self.manifest.vocab_size, self.decoder.runner
        tokens, tap, guide = job.tokens, None, None
        if job.virtual_tokens:
            if not isinstance(runner.network.program.passes["decode"].stages[0], Call):
                raise RequestError("this build has its embeddings inside a block: build it again for virtual tokens")
            tokens = [token if token < size else size - 1 - token for token in tokens]
            tap = embed_virtual(job, tokens, runner.width, runner.device)
        if job.guided_decoding_guide_type:
            if not self.guides:
                raise RequestError("a guide needs an end token, and this model has none")
            guide = await asyncio.to_thread(self.guides.make, job.guided_decoding_guide_type, job.guided_decoding_guide)
        return Sequence(tokens, sampling, tap=tap, guide=guide)

    def _sampling(self, job: Job) -> Sampling:
        limits, prompt = self.manifest.limits, len(job.tokens)
        longest = self.decoder.max_prompt_length
        if not 0 < prompt <= longest:
            raise RequestError(f"the prompt has {prompt} tokens, and this model takes from 1 to {longest}")
        others = chain(job.embedding_bias, *job.bad_words, *job.drafts, [job.end_id or 0])
        highest = max(max(job.tokens) - job.virtual_tokens, *others)
        if highest >= self.manifest.vocab_size:
            raise RequestError(f"token id {highest} is beyond the vocabulary of {self.manifest.vocab_size}")
        if job.beam_width == 1 and job.sequences > limits.max_batch_size:
            raise RequestError(f"num_return_sequences is {job.sequences}, and the limit is {limits.max_batch_size}")
        room = self.decoder.max_length - prompt
        most = min(job.max_tokens or room, room)
        if job.min_tokens > most:
            raise RequestError(f"min_tokens is {job.min_tokens}, but max_tokens and the model's length allow {most}")
        own_end = [] if job.end_id is None else [job.end_id]
        samples = job.top_k > 1 or job.top_p > 0
        return Sampling(
            max_tokens=most,
            min_tokens=job.min_tokens,
            end_tokens=() if job.end_id == -1 else (*self.end_tokens, *own_end),
            temperature=float(samples) if job.temperature is None else job.temperature,
            top_k=job.top_k,
            top_p=job.top_p or 1,
            seed=secrets.randbits(63) if job.seed is None else job.seed,
            penalties=(job.repetition_penalty, job.presence_penalty, job.frequency_penalty),
            bias=tuple(job.embedding_bias.items()),
            bad_words=tuple(job.bad_words),
            adapter=self.manifest.adapter(job.lora_name, job.lora_task_id),
            salt=blake2b(job.prompt_embedding_table).digest() if job.virtual_tokens else b"",
            context_logits=job.return_context_logits,
            generation_logits=job.return_generation_logits,
        )

    async def _draw(self, job: Job, root: Sequence, number: int, emit: Callable[[Piece], None] | None) -> Piece:
        context = root.sampling.context_logits and number == 0  # a row's sequences share them
        sampling = replace(root.sampling, seed=root.sampling.seed + number, context_logits=context)
        output, due = Output(job, self.vocabulary, sampling.end_tokens), 0.0
        start, first = monotonic(), 0.0

        def listen(sequence: Sequence) -> bool:
            nonlocal due, first
            first = first or monotonic()
            sends = emit and not sequence.finish_reason and monotonic() >= due
            if sends or job.stop_words:
                output.catch_up(sequence.tokens, sequence.log_probs)
            if emit and sends and not output.text.stopped:
                emit(output.take())
                due = monotonic() + _pause(self._streams)
            return output.text.stopped

        sequence = Sequence(
            list(root.tokens), sampling, listener=listen, tap=root.tap, guide=root.guide and root.guide.copy()
        )
        self._streams += bool(emit)
        try:
            await self._decode(job, sequence)
        finally:
            self._streams -= bool(emit)
        output.catch_up(sequence.tokens, sequence.log_probs)
        self.tally.timings.append(("time_to_first_token", first - start))
        if later := len(sequence.log_probs) - 1:
            self.tally.timings.append(("time_per_token", (monotonic() - first) / later))
        return self._last_piece(job, output, sequence.finish_reason, sequence.logits, number)

    async def _decode(self, job: Job, sequence: Sequence) -> None:
        most = USUAL_DRAFT * bool(self.drafter or job.drafts) if job.num_draft_tokens is None else job.num_draft_tokens
        if not most:
            return await self.decoder.generate(sequence)
        by_model = self.drafter and not job.drafts and model_drafts(self.drafter, sequence)
        async with by_model or nullcontext(Repeats(sequence, job.drafts)) as draft:
            await speculate(self.decoder, sequence, draft, most, self.tally.counts)

    def _last_piece(self, job: Job, output: Output, reason: str, runs: dict[int, Download], number: int) -> Piece:
        piece, prompt = output.take(reason), len(job.tokens)
        self.tally.counts["input_tokens"] += prompt * (number == 0)
        self.tally.counts["output_tokens"] += output.count
        if runs:
            rows, piece.vocab_size = logits.by_position(runs), self.manifest.vocab_size
            piece.context_logits = logits.join(rows, 0, prompt * (job.return_context_logits and number == 0))
            piece.generation_logits = logits.join(rows, prompt - 1, output.count * job.return_generation_logits)
        return piece

    async def _search(self, job: Job, root: Sequence) -> list[Piece]:
        pieces: list[Piece] = []
        found = await beam_search(self.decoder, root, job.beam_width, job.length_penalty)
        for hypothesis in (found * job.sequences)[: job.sequences]:  # bans can leave fewer endings than beams
            output = Output(job, self.vocabulary, root.sampling.end_tokens)
            output.catch_up(hypothesis.output, hypothesis.log_probs)
            pieces.append(self._last_piece(job, output, hypothesis.finish_reason, hypothesis.logits, len(pieces)))
        return pieces
