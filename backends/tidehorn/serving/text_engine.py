"""NAME_engine for text. The ensemble sends it jobs, and clients may send it token ids."""

import asyncio
from functools import partial
from typing import Any

from tidehorn.errors import RequestError
from tidehorn.network import Network
from tidehorn.serving.adapter import Arrays, padded, rows
from tidehorn.serving.engine_adapter import Call, EngineAdapter
from tidehorn.serving.tensors import TEXT
from tidehorn.serving.text_options import options, scores
from tidehorn.text.engine import TextEngine
from tidehorn.text.job import Job, Piece, Update


def _job(row: Arrays) -> Job:
    if "JOB" in row:
        return Job.model_validate_json(row["JOB"][0])
    if any(row.get("stop", ())):
        return Job(stop=True)
    if "input_ids" not in row:
        raise RequestError("send input_ids")
    length = row["input_lengths"].item() if "input_lengths" in row else len(row["input_ids"])
    if not 0 <= length <= len(row["input_ids"]):
        raise RequestError(f"input_lengths is {length}, but there are {len(row['input_ids'])} input_ids")
    renamed = {
        name: row[own] for own, name in (("request_output_len", "max_tokens"), ("streaming", "stream")) if own in row
    }
    return Job(tokens=row["input_ids"][:length].tolist(), **options(row | renamed))


class TritonPythonModel(EngineAdapter):
    stage = TEXT.engine
    engine: TextEngine

    def start(self, network: Network) -> None:
        self.engine = TextEngine(network)

    async def answer(self, call: Call) -> dict[str, Any]:
        jobs = list(map(_job, rows(call.inputs)))
        arrival = float(call.inputs["ARRIVAL"].min()) if "ARRIVAL" in call.inputs else call.arrival
        if not self.admit(call, any(job.stop for job in jobs), arrival):
            return self._outputs(call, [Job()], [Piece(finish_reason="cancelled")])
        if len({job.sequences for job in jobs}) != 1:
            raise RequestError("the rows of a request must return the same number of sequences")
        self.engine.check_logits(jobs)
        each = jobs[0].sequences
        totals = [0.0] * len(jobs) * each

        def emit(row: int, index: int, piece: Piece) -> None:
            pieces = [Piece(cum_log_prob=total) for total in totals]
            pieces[row * each + index], totals[row * each + index] = piece, piece.cum_log_prob
            self.send(call, self._outputs(call, jobs, pieces))

        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(
                    self.engine.generate(job, partial(emit, row) if job.stream and self.streaming else None)
                )
                for row, job in enumerate(jobs)
            ]
        return self._outputs(call, jobs, [piece for task in tasks for piece in task.result()])

    def _outputs(self, call: Call, jobs: list[Job], pieces: list[Piece]) -> dict[str, Any]:
        if not call.direct:
            update = Update(input_tokens=[len(job.tokens) for job in jobs], pieces=pieces)
            return {"RESULT": [update.model_dump_json(exclude={"pieces": {"__all__": {"tokens"}}}).encode()]}
        return scores(pieces, len(jobs)) | {
            "output_ids": padded([piece.tokens for piece in pieces], len(jobs), jobs[0].pad_id),
            "sequence_length": padded([[len(piece.tokens)] for piece in pieces], len(jobs))[..., 0],
        }
