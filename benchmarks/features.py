"""What each generation feature costs: under load through the server, and for drafts as a single step."""

import json
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.workload import Figures, Measure
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sampling, Sequence

RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}, "size": {"type": "integer"}}}
ENDLESS_JSON = {"type": "array", "items": RECORD | {"required": ["name", "size"]}, "minItems": 100}
DRAFTED, CHECKED = 4, 16


def loads(adapters: int) -> dict[str, list[dict[str, Any]]]:
    """Each load's options, which its requests take in turn."""
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(ENDLESS_JSON)}
    return {
        "guided JSON": [guide | {"end_id": None}],
        "log-probabilities": [{"return_log_probs": True}],
    } | ({f"{adapters} adapters": [{"lora_name": str(number)} for number in range(adapters)]} if adapters else {})


def time_checking(decoder: Decoder, prompts: list[list[int]]) -> Figures:
    """From scheduling to results, for branches that add one token, or one token and a draft."""
    scheduler, times = decoder.scheduler, {0: list[float](), DRAFTED: list[float]()}
    sequences = [Sequence(prompt, Sampling(1, branching=True, ranked=False)) for prompt in prompts[:CHECKED]]
    for drafted in [None, *[0, DRAFTED] * 12]:
        if drafted is not None:
            sequences = [parent.branch([1] * (1 + drafted), drafted=drafted) for parent in sequences]
        start = perf_counter()
        for sequence in sequences:
            scheduler.add(sequence)
        while scheduler.waiting or scheduler.running:
            step = scheduler.schedule()
            scheduler.finish(step, decoder.runner.run(step).wait().tolist())
        times.get(-1 if drafted is None else drafted, []).append(perf_counter() - start)
    scheduler.release(sequences)
    return {
        Measure(f"a step of {len(sequences)} sequences with {drafted} drafted tokens each", "ms"): median(own) * 1e3
        for drafted, own in times.items()
    }
