"""NAME_preprocess for speech: checks a request and decodes its audio."""

from time import monotonic
from typing import Any

import numpy as np

from tidehorn.errors import RequestError
from tidehorn.serving.adapter import Arrays, Transform, rows, text
from tidehorn.serving.tensors import SPEECH
from tidehorn.speech import SAMPLE_RATE, audio, codecs
from tidehorn.speech.job import Job
from tidehorn.speech.vocabulary import Vocabulary
from tidehorn.speech.windows import Cutter

STRINGS = "TEXT_PREFIX", "LANGUAGE", "TASK", "PROMPT", "TIMESTAMPS", "LORA_NAME"
SCALARS = "MIN_TOKENS", "MAX_TOKENS", "BEAM_WIDTH", "TEMPERATURE", "SEQUENTIAL", "SKIP_SILENCE"
PROMPT_CHARACTERS = 20_000  # its end, which is more than can fit as tokens


class TritonPythonModel(Transform):
    stage = SPEECH.preprocess

    def load(self, args: dict[str, str]) -> None:
        self.vocabulary, self.cutter = Vocabulary(self.folder), Cutter()

    def transform(self, inputs: Arrays) -> dict[str, Any]:
        arrival = monotonic()
        if np.any(stops := inputs.get("STOP", ())):
            job = Job(length=1, stop=True, arrival=arrival)
            return {"SAMPLES": np.zeros((len(stops), 1)), "JOB": [job.model_dump_json().encode()] * len(stops)}
        if ("AUDIO" in inputs) == ("WAV" in inputs):
            raise RequestError("send exactly one of AUDIO (the bytes of a file) and WAV (16 kHz samples)")
        size = inputs["WAV"].nbytes if "WAV" in inputs else sum(map(len, inputs["AUDIO"].flat))
        if size > audio.MAX_BYTES:
            raise RequestError(f"the audio has {size} bytes, and the limit is 1 GiB a request")
        recordings, jobs = [], []
        for row in rows(inputs):
            job = Job(length=1, arrival=arrival, **self._options(row))  # before the audio, which is slow to decode
            if "AUDIO" in row:
                samples = audio.from_file(row["AUDIO"][0])
            else:
                samples = audio.from_wave(row["WAV"], row["WAV_LENS"].item() if "WAV_LENS" in row else None)
            recordings.append(samples)
            longest = max(map(len, recordings))
            codecs.check_seconds(len(recordings) * longest / SAMPLE_RATE)  # the rows travel padded
            job.length, job.windows = len(samples), self.cutter.cut(samples, job.skip_silence)
            jobs.append(job.model_dump_json().encode())
        if len(recordings) == 1:
            return {"SAMPLES": recordings[0][None], "JOB": jobs}
        return {"SAMPLES": np.stack([np.pad(each, (0, longest - len(each))) for each in recordings]), "JOB": jobs}

    def _options(self, row: Arrays) -> dict[str, Any]:
        # An empty string is an unset one, so that the rows of a request can differ.
        strings = {name: text(name, row[name][0]) for name in STRINGS if name in row}
        fields = self.vocabulary.parse_prefix(strings["TEXT_PREFIX"]) if strings.get("TEXT_PREFIX") else {}
        if prompt := strings.get("PROMPT", "").strip()[-PROMPT_CHARACTERS:]:
            fields["context"] = fields.get("context", []) + self.vocabulary.encode(f" {prompt}")
        fields["lora_name"] = strings.get("LORA_NAME", "")
        if strings.get("TIMESTAMPS"):
            fields["timestamps"] = strings["TIMESTAMPS"].lower()
        for name, normalise in ("language", self.vocabulary.language_code), ("task", str.lower):
            given = {normalise(value) for value in (fields.get(name), strings.get(name.upper())) if value}
            if len(given) > 1:
                raise RequestError(f"{name.upper()} and TEXT_PREFIX disagree: {' and '.join(sorted(given))}")
            if given:
                fields[name] = given.pop()
        return fields | {name.lower(): row[name].item() for name in SCALARS if name in row}
