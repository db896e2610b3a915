"""Times words by where the alignment heads look as the decoder reads a window's text."""

import asyncio
import unicodedata
from collections import defaultdict
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.mixers.cache import Cache
from tidehorn.network import Network
from tidehorn.speech.job import Segment, Word
from tidehorn.speech.timestamps import TICK
from tidehorn.speech.vocabulary import Vocabulary

MEDIAN_WIDTH = 7  # frames
UNSPACED = {"ja", "lo", "my", "th", "yue", "zh"}  # languages in which each character or token is timed


def warp(cost: NDArray[np.float32]) -> list[int]:
    """The frame at which each row starts, on the cheapest path through [rows, frames] that never goes back."""
    rows, frames = cost.shape
    sums = np.cumsum(cost, 1, np.float64)
    totals = np.full((rows + 1, frames + 1), np.inf)  # row and column 0 lie before the path
    totals[0, 0] = 0
    entries = np.empty((rows, frames))  # the cost of entering a row at a frame, less that row's sum before it
    for row in range(rows):
        entries[row] = np.minimum(totals[row, :-1], totals[row, 1:]) - (sums[row] - cost[row])
        totals[row + 1, 1:] = sums[row] + np.minimum.accumulate(entries[row])
    starts, last = [], frames - 1
    for row in reversed(range(rows)):
        starts.append(start := int(entries[row, : last + 1].argmin()))
        last = start - bool(totals[row, start] < totals[row, start + 1])
    return starts[::-1]


def _is_punctuation(text: str) -> bool:
    return all(unicodedata.category(character).startswith("P") for character in text)


class Aligner:
    def __init__(self, network: Network, decoder: Decoder, vocabulary: Vocabulary) -> None:
        self.network, self.decoder, self.vocabulary = network, decoder, vocabulary
        layers = list(network.program.kept_in("sources"))
        heads = defaultdict(list)
        for layer, head in vocabulary.speech.alignment_heads:
            heads[layers[layer]].append(head)
        self.heads = {name: torch.tensor(own, device=network.device.torch) for name, own in heads.items()}

    async def add_words(
        self, segments: list[Segment], prompt: list[int], source: int, adapter: int, seconds: float, language: str
    ) -> None:
        """Also moves each segment's bounds to its words'. All times are from the window's start."""
        text = [token for segment in segments for token in segment.tokens]
        tokens = [*prompt, *text, self.vocabulary.end][: self.decoder.max_length - 1]
        attention = await self._attention(tokens, source, adapter, max(1, int(seconds / TICK)))
        # The row before a token is the one that chose it.
        times = [frame * TICK for frame in await asyncio.to_thread(warp, -attention[len(prompt) - 1 : -1])]
        times += [seconds] * (len(text) + 1 - len(times))
        for segment in segments:
            segment.words = self._words(segment.tokens, times, language in UNSPACED)
            del times[: len(segment.tokens)]
        words = [word for segment in segments for word in segment.words]
        # The path gives a pause to the word after it, so a word that opens a sentence gets at most twice the usual.
        longest = 2 * min(0.7, median([word.end - word.start for word in words if word.end > word.start] or [0.7]))
        for before, word in zip([None, *words], words):
            if not before or _is_punctuation(before.text[-1:]):
                word.start = max(word.start, word.end - longest)
        for segment in segments:
            segment.start, segment.end = segment.words[0].start, segment.words[-1].end

    async def _attention(self, tokens: list[int], source: int, adapter: int, frames: int) -> NDArray[np.float32]:
        queries: dict[str, Tensor] = {}

        def keep(name: str, position: int, inputs: Tensor, outputs: Tensor) -> None:
            if name in self.heads:
                whole = queries.setdefault(name, inputs.new_empty(len(tokens), inputs.shape[1]))
                whole[position : position + len(inputs)] = inputs

        await self.decoder.generate(Sequence(list(tokens), Sampling(1, adapter=adapter), source, tap=keep))
        total = self.network.device.zeros(len(tokens), frames, dtype=torch.float32)
        for name, heads in self.heads.items():
            cache = Cache(self.network.states[name], **self.network.extras(name))
            keys = cache.read(source, torch.float32)[0, :, :frames]
            own = queries[name].unflatten(1, (len(keys), -1)).transpose(0, 1)
            weights = (own[heads].float() @ keys[heads].mT / keys.shape[2] ** 0.5).softmax(2)
            deviation, mean = torch.std_mean(weights, 1, correction=0, keepdim=True)
            padded = pad((weights - mean) / (deviation + 1e-12), [MEDIAN_WIDTH // 2] * 2, "replicate")
            total += padded.unfold(2, MEDIAN_WIDTH, 1).median(3).values.sum(0)
        return (await self.network.device.download(total).arrive()).numpy()

    def _words(self, tokens: list[int], times: list[float], unspaced: bool) -> list[Word]:
        words: list[Word] = []
        first = 0
        for index in range(1, len(tokens) + 1):
            text = self.vocabulary.decode(tokens[first:index])
            if text.endswith("\ufffd") and index < len(tokens):
                continue  # part of a character
            if not words or text.startswith(" ") or (unspaced and not _is_punctuation(text)):
                words.append(Word(start=times[first], end=times[index], text=text))
            else:
                words[-1].text += text
                words[-1].end = words[-1].end if _is_punctuation(text) else times[index]
            first = index
        return words
