"""What an engine has done since its metrics were last published."""

from collections import defaultdict, deque

MOST_TIMINGS = 200  # a busier engine publishes a sample, and one with no server does not pile them up


class Tally:
    def __init__(self) -> None:
        self.counts: dict[str, float] = defaultdict(float)
        self.timings: deque[tuple[str, float]] = deque(maxlen=MOST_TIMINGS)

    def take(self) -> "Tally":
        taken = Tally()
        taken.counts, taken.timings, self.counts, self.timings = self.counts, self.timings, taken.counts, taken.timings
        return taken
