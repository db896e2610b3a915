"""NAME_engine for speech."""

import asyncio
from functools import partial
from typing import Any

from tidehorn.network import Network
from tidehorn.serving.engine_adapter import Call, EngineAdapter
from tidehorn.serving.tensors import SPEECH
from tidehorn.speech import SAMPLE_RATE
from tidehorn.speech.engine import SpeechEngine
from tidehorn.speech.job import TRANSCRIPTS, Job, Transcript


class TritonPythonModel(EngineAdapter):
    stage = SPEECH.engine
    engine: SpeechEngine

    def start(self, network: Network) -> None:
        self.engine = SpeechEngine(network)

    def waiting_windows(self) -> int:
        return self.engine.encoder.waiting

    async def answer(self, call: Call) -> dict[str, Any]:
        jobs = [Job.model_validate_json(job) for [job] in call.inputs["JOB"]]
        if not self.admit(call, jobs[0].stop, jobs[0].arrival or call.arrival):
            return {"RESULT": [TRANSCRIPTS.dump_json([Transcript(language="", duration=0)])]}

        def emit(row: int, piece: Transcript) -> None:
            pieces = [Transcript(language="", duration=job.length / SAMPLE_RATE) for job in jobs]
            pieces[row] = piece
            self.send(call, {"RESULT": [TRANSCRIPTS.dump_json(pieces)]})

        async with asyncio.TaskGroup() as group:
            rows = [
                group.create_task(self.engine.transcribe(samples, job, partial(emit, row) if self.streaming else None))
                for row, (samples, job) in enumerate(zip(call.inputs["SAMPLES"], jobs))
            ]
        return {"RESULT": [TRANSCRIPTS.dump_json([row.result() for row in rows])]}
