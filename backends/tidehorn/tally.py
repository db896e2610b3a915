"""What an engine has done since its metrics were last published."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

MOST_TIMINGS = 200  # a busier engine publishes a sample, and one with no server does not pile them up


@dataclass
class Tally:
    counts: Any = field(default_factory=Counter)  # of floats too, which the type of a Counter does not allow
    timings: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=MOST_TIMINGS))

    def take(self) -> "Tally":
        taken = Tally(self.counts.copy(), self.timings.copy())
        self.counts.clear()
        self.timings.clear()
        return taken
