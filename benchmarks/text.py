"""Text models on distinct prompts, with a fixed number of tokens in and out."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from benchmarks import checkpoints, features
from benchmarks.hardware import Ceilings, seconds
from benchmarks.parity import decode_with_logits, relative_error
from benchmarks.workload import Figures, Load, Measure, Workload, time_requests
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.manifest import Manifest
from tidehorn.network import Network
from tidehorn.program import Call, Program
from tidehorn.text.engine import TextEngine
from tidehorn.text.job import Job
from tidehorn_client import AsyncClient

TOKENS, STREAMS, SHORT, LONG, LONGEST = 128, 64, 4, 512, 30_000
ALONE = Measure("one request alone", "tokens/s")
LOADED = Measure(f"{TOKENS} in, {TOKENS} out", "tokens/s")
STREAMED = Measure("the same, streamed", "tokens/s")
DECODING = Measure(f"{SHORT} in, {LONG} out", "tokens/s")
LONG_PROMPT = Measure(f"a prompt of {LONGEST} tokens", "ms")


def text_logit_error(decoder: Decoder, peer: Any, prompts: list[list[int]], tokens: int) -> float:
    """Decodes the prompts together, and feeds a sample of the results to transformers."""
    sequences = [Sequence(list(prompt), Sampling(tokens)) for prompt in prompts]
    errors = []
    for sequence, logits in list(zip(sequences, decode_with_logits(decoder, sequences)))[:: len(prompts) // 6 + 1]:
        with torch.inference_mode():
            expected = peer(torch.tensor([sequence.tokens[:-1]], device=peer.device)).logits[0, -tokens:]
        assert logits.argmax(1).tolist() == sequence.output
        errors.append(relative_error(logits, expected))
    return float(np.max(errors))


class TextWorkload(Workload):
    loaded, rounds = LOADED, 3

    def make_peer(self) -> Any:
        """Each layer adds a little to the residual, as in a trained model. Otherwise 32 random layers would amplify
        FP8's rounding to half the size of the logits, and a check could not tell it from a fault."""
        peer = super().make_peer()
        for name, weight in () if self.recurrent else peer.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.data /= (2 * peer.config.num_hidden_layers) ** 0.5
            if "embed_tokens" in name:
                weight.data /= peer.config.initializer_range
        return peer

    def write_checkpoint(self, peer: Any, folder: Path) -> None:
        checkpoints.write_text(peer, folder)

    def ids(self, rows: int) -> list[list[int]]:
        return np.random.default_rng(rows).integers(self.geometry["vocab_size"], size=(rows, TOKENS)).tolist()

    def logit_error(self, network: Network, peer: Any) -> float:
        decoder = Decoder(network, [])
        batches = (1, 4), (network.capacity.seats, 24)  # the longer run lasts until the batch is full
        return max(text_logit_error(decoder, peer, self.ids(rows), tokens) for rows, tokens in batches)

    @property
    def recurrent(self) -> bool:
        return "mamba" in self.geometry["model_type"]

    async def _rate(self, send: Callable[[int], Awaitable[None]], rounds: int, tokens: int = TOKENS) -> float:
        return (
            rounds
            * self.batch
            * tokens
            / await time_requests(send, range(rounds * self.batch), self.batch, stagger=0.0005)
        )

    async def time_ours(self, client: AsyncClient, manifest: Manifest) -> Figures:
        model = manifest.name
        random, firsts, gaps = np.random.default_rng(0), list[float](), list[float]()
        added = (await client.generate(checkpoints.WORDS[0], model, max_tokens=1)).input_tokens - 1
        words = np.array(checkpoints.WORDS)

        def prompt(length: int = TOKENS) -> str:
            return " ".join(random.choice(words, length - added).tolist())

        async def send(number: int, length: int = TOKENS, tokens: int = TOKENS, turns: Any = ()) -> None:
            options: Any = {"max_tokens": tokens, "end_id": -1} | (turns[number % len(turns)] if turns else {})
            result = await client.generate(prompt(length), model, **options)
            assert (result.input_tokens, result.output_tokens) == (length, tokens)

        async def stream(_: int) -> None:
            times, written = [perf_counter()], 0
            async for piece in client.stream(prompt(), model, max_tokens=TOKENS, end_id=-1):
                times.append(perf_counter())
                written += piece.output_tokens
            assert written == TOKENS
            firsts.append(times[1] - times[0])
            gaps.extend(np.diff(times[1:]))

        figures = {ALONE: TOKENS / median([await time_requests(send, range(1), 1) for _ in range(3)])}
        figures[LOADED] = await self._rate(send, self.rounds)
        if self.recurrent:
            figures[DECODING] = await self._rate(partial(send, length=SHORT, tokens=LONG), 1, LONG)
        if self.brief:
            return figures
        figures[STREAMED] = await self._rate(stream, self.rounds)
        if self.device == "cuda":
            figures[LONG_PROMPT] = 1e3 * await time_requests(partial(send, length=LONGEST, tokens=1), range(1), 1)
        for name, turns in features.loads(len(manifest.adapters)).items() if self.features else ():
            figures[Measure(f"the same with {name}", "tokens/s")] = await self._rate(
                partial(send, turns=turns), self.rounds
            )
        if self.features:
            beams = partial(send, turns=[{"beam_width": 4}])
            rate = self.batch // 4 * TOKENS / await time_requests(beams, range(self.batch // 4), self.batch // 4)
            figures[Measure("the same with 4 beams", "tokens/s")] = rate
        firsts.clear()
        gaps.clear()
        streams = min(STREAMS, self.batch)
        await time_requests(stream, range(3 * streams), streams)
        for name, waits in ("time to first token", firsts), ("gap between pieces", gaps):
            figures[Measure(f"{streams} streams, p99 {name}", "ms")] = float(np.quantile(waits, 0.99)) * 1e3
        return figures

    def bare_load(self, network: Network) -> tuple[Load, Figures]:
        engine, random = TextEngine(network), np.random.default_rng(0)
        drafts = features.time_checking(engine.decoder, self.ids(self.batch)) if self.features else {}

        async def send(_: int) -> None:
            prompt = random.integers(self.geometry["vocab_size"], size=TOKENS).tolist()
            [piece] = await engine.generate(Job(tokens=prompt, max_tokens=TOKENS, end_id=-1))
            assert piece.count == TOKENS

        return partial(self._rate, send), drafts

    def time_transformers(self, compiled: bool) -> Figures:
        peer = self.make_peer()

        def rate(rows: int) -> float:
            ids = torch.tensor(self.ids(rows), device=self.device)
            options = {"cache_implementation": "static"} if compiled else {}  # which makes it compile its steps

            def generate(tokens: int = TOKENS) -> None:
                made = peer.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **options)
                assert made.shape == (rows, TOKENS + tokens)

            return rows * TOKENS / seconds(generate, repeats=1, warm=lambda: generate(TOKENS if compiled else 2))

        return {ALONE: rate(1), LOADED: rate(self.batch)}

    def floor(self, program: Program, page_size: int, ceilings: Ceilings) -> Figures:
        """A recurrent state must be read for each token, but need not be written."""
        state = ceilings.state(program, "seats") + ceilings.state(program, "pages") * 1.5 * TOKENS / page_size

        def step(rows: int, tokens: int) -> float:
            return (
                ceilings.products(program, ["decode"], tokens)
                + ceilings.products(program, ["head"], rows)
                + rows * state
            )

        attentions = [call.settings for call in program.passes["decode"].stages if isinstance(call, Call)]
        heads = sum(own["heads"] for own in attentions if "kv_heads" in own)
        pairs = heads * LONGEST**2 / 2  # of a query and a key
        attending = sum(4 * pairs * state.entry.shape[-1] for state in list(program.kept_in("pages").values())[:1])
        return {
            LONG_PROMPT: 1e3 * (ceilings.products(program, ["decode"], LONGEST) + attending / ceilings.arithmetic),
            ALONE: 1 / (step(1, 1) + ceilings.products(program, ["decode"], TOKENS) / TOKENS),
            LOADED: self.batch / step(self.batch, 2 * self.batch),  # a step carries as many prompt tokens as it makes
        } | ({DECODING: self.batch / step(self.batch, self.batch)} if self.recurrent else {})
