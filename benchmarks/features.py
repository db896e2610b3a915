"""What each generation feature costs: under load through the server, and for drafts as a single step."""

import asyncio
import json
from collections import defaultdict
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.workload import Figures, Measure
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sampling, Sequence

RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}, "size": {"type": "integer"}}}
ENDLESS_JSON = {"type": "array", "items": RECORD | {"required": ["name", "size"]}, "minItems": 100}
DRAFTED, CHECKED = 4, 16


def loads(adapters: int) -> dict[str, Any]:
    """Each load's options, which its requests take in turn."""
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(ENDLESS_JSON)}
    return {
        "guided JSON": [guide | {"end_id": None}],
    } | ({f"{adapters} adapters": [{"lora_name": str(number)} for number in range(adapters)]} if adapters else {})


def time_checking(decoder: Decoder, prompts: list[list[int]]) -> Figures:
    """Steps that add one token to each sequence, or one token and a draft."""
    scheduler, runner, times = decoder.scheduler, decoder.runner, defaultdict(list)
    sequences = [Sequence(prompt, Sampling(1, branching=True, ranked=False)) for prompt in prompts[:CHECKED]]
    asyncio.run(decoder.generate(*sequences))
    for drafted in [0, DRAFTED] * 12:
        start = perf_counter()
        sequences = [parent.branch([1] * (1 + drafted), drafted=drafted) for parent in sequences]
        for sequence in sequences:
            scheduler.add(sequence)
        while scheduler.waiting or scheduler.running:
            step = scheduler.schedule()
            results = runner.run(step).wait().tolist()
            scheduler.finish(step, results)
        times[drafted, "with the host's work"].append(perf_counter() - start)
        if runner.device.cuda:  # the step's graphs again, back to back, as when the host keeps ahead
            step.admitted, step.copies, start = {}, {}, perf_counter()
            [runner.run(step) for _ in range(5)][-1].wait()
            times[drafted, "on the device"].append((perf_counter() - start) / 5)
    scheduler.release(sequences)
    return {
        Measure(f"a step of {len(sequences)} sequences with {drafted} drafted tokens each, {how}", "ms"): median(own)
        * 1e3
        for (drafted, how), own in sorted(times.items())
    }
