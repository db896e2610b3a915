"""What an engine has done since its metrics were last published."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

MOST_TIMINGS = 200  # a busier engine publishes a sample, and one with no server does not pile them up


@dataclass
class Tally:
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    timings: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=MOST_TIMINGS))

    def take(self) -> "Tally":
        taken = Tally(self.counts.copy(), self.timings.copy())
        self.counts.clear()
        self.timings.clear()
        return taken
