"""Turns tokens into text as they come."""

import codecs
from collections.abc import Callable


class Detokenizer:
    """Text that it has given out is final: it holds back half a character, and whatever may be the start of a stop."""

    def __init__(self, spell: Callable[[int], bytes], stops: list[str], trim: str = "") -> None:
        """Each character of `trim`, in turn, is dropped if the text starts with it."""
        self.spell, self.stops, self._trim = spell, stops, trim
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._text = ""
        self.stopped = False

    def push(self, *tokens: int) -> None:
        self._extend(self._decode(b"".join(map(self.spell, tokens))))

    def _extend(self, new: str) -> None:
        while new and self._trim:
            new, self._trim = new.removeprefix(self._trim[0]), self._trim[1:]
        searched = len(self._text)
        self._text += new
        starts = [start for stop in self.stops if (start := self._text.find(stop, max(0, searched - len(stop)))) >= 0]
        if starts:
            self._text, self.stopped = self._text[: min(starts)], True

    def take(self, last: bool) -> str:
        if last and not self.stopped:
            self._extend(self._decode(b"", True))
        text, cut = self._text, len(self._text)
        if not (last or self.stopped):
            tails = range(max(0, cut - max(map(len, self.stops), default=0)), cut)
            cut = next((at for at in tails if any(stop.startswith(text[at:]) for stop in self.stops)), cut)
        self._text = text[cut:]
        return text[:cut]
