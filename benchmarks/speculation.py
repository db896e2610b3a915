"""Speculative decoding with real weights: how many drafted tokens are accepted, and what that gains.

python -m benchmarks.speculation HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter

import typer

from benchmarks.checkpoints import recipe
from tidehorn.device import Device
from tidehorn.manifest import engine_folder
from tidehorn.network import Network
from tidehorn.text.chat import Message
from tidehorn.text.engine import TextEngine
from tidehorn.text.job import Job
from tidehorn_build.build import build as build_model

TOKENS = 96
TASKS = {
    "open questions": [
        "Why does the tide come in twice a day?",
        "Write a Python function that merges two sorted lists.",
    ],
    "editing": [
        f"Correct any typos in this text:\n\n{' '.join(topics[name].split())[:450]}" for name in ("pass", "truth")
    ],
}


async def compare(engine: TextEngine) -> None:
    drafter = engine.drafter
    for task, questions in TASKS.items():
        prompts = [engine.vocabulary.chat([Message(role="user", content=question)]) for question in questions]
        await asyncio.gather(*(engine.generate(Job(tokens=prompt, max_tokens=1)) for prompt in prompts))
        for name, drafted, own in [
            ("plain", 0, None),
            ("n-grams", 4, None),
            *[("draft model", 4, drafter)] * bool(drafter),
        ]:
            engine.drafter, start = own, perf_counter()
            engine.tally.counts.clear()
            for prompt in prompts:
                await engine.generate(Job(tokens=prompt, max_tokens=TOKENS, num_draft_tokens=drafted))
            tally = engine.tally.counts
            rate = tally["output_tokens"] / (perf_counter() - start)
            right = f"{tally['accepted_tokens']} of {tally['drafted_tokens']} drafted were right"
            print(f"{task}, {name}: {rate:.1f} tokens/s, {right}")


def main(model: str, draft: str | None = None, build: str = "executor=auto") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        manifest = build_model(recipe(model, build, draft=draft), "model", Path(scratch))
        asyncio.run(compare(TextEngine(Network(engine_folder(Path(scratch), "model"), Device(manifest.device)))))


if __name__ == "__main__":
    typer.run(main)
