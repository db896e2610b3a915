"""An engine's Prometheus metrics, on Triton's own port. Each update is a call to Triton, so they are gathered first."""

from functools import cache
from typing import Any

import triton_python_backend_utils as triton

from tidehorn.decoding.decoder import Decoder
from tidehorn.tally import Tally

SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30]
FAMILIES = {
    "queue_depth": ("GAUGE", "Sequences and windows that wait for a seat"),
    "running_requests": ("GAUGE", "Requests in the engine, waiting or not"),
    "seats_used_ratio": ("GAUGE", "Share of the seats that are taken"),
    "pages_used_ratio": ("GAUGE", "Share of the pages of keys and values that are taken"),
    "input_tokens_total": ("COUNTER", "Prompt tokens of finished text requests"),
    "output_tokens_total": ("COUNTER", "Tokens written for finished requests"),
    "drafted_tokens_total": ("COUNTER", "Guesses on the best path of each draft"),
    "accepted_tokens_total": ("COUNTER", "Those that were right"),
    "audio_seconds_total": ("COUNTER", "Audio transcribed"),
    "refused_requests_total": ("COUNTER", "Requests turned away because the engine was full"),
    "time_to_first_token_seconds": ("HISTOGRAM", "From a text request's reaching the engine"),
    "time_per_token_seconds": ("HISTOGRAM", "A text sequence's mean, after its first token"),
}


@cache
def _family(name: str) -> Any:
    kind, description = FAMILIES[name]
    return triton.MetricFamily(
        name=f"tidehorn_{name}", description=description, kind=getattr(triton.MetricFamily, kind)
    )


def gauges(decoder: Decoder, requests: int, windows: int) -> dict[str, float]:
    scheduler = decoder.scheduler
    return {
        "queue_depth": len(scheduler.waiting) + windows,
        "running_requests": requests,
        "seats_used_ratio": 1 - scheduler.seats.available / scheduler.seats.size,
        "pages_used_ratio": 1 - scheduler.pages.available / scheduler.pages.size,
    }


class Metrics:
    def __init__(self, **labels: str) -> None:
        self._metrics = {
            name: _family(name).Metric(labels=labels, **({"buckets": SECONDS} if kind == "HISTOGRAM" else {}))
            for name, (kind, _) in FAMILIES.items()
        }
        self._shown: dict[str, float] = {}

    def publish(self, levels: dict[str, float], tally: Tally) -> None:
        for name, level in levels.items() - self._shown.items():
            self._metrics[name].set(level)
        self._shown = levels
        for name, count in tally.counts.items():
            self._metrics[f"{name}_total"].increment(count)
        for name, seconds in tally.timings:
            self._metrics[f"{name}_seconds"].observe(seconds)
