"""NAME_postprocess for speech: tokens to text."""

import json
from typing import Any

from tidehorn.serving.adapter import Postprocess
from tidehorn.serving.tensors import SPEECH
from tidehorn.speech.job import TRANSCRIPTS
from tidehorn.speech.vocabulary import Vocabulary


class TritonPythonModel(Postprocess):
    stage = SPEECH.postprocess

    def load(self, args: dict[str, str]) -> None:
        self.vocabulary = Vocabulary(self.folder)

    def present(self, result: bytes, wanted: set[str]) -> dict[str, Any]:
        texts, details = [], []
        for transcript in TRANSCRIPTS.dump_python(TRANSCRIPTS.validate_json(result)):
            for segment in transcript["segments"]:
                segment["text"] = self.vocabulary.decode(segment["tokens"])
            text = "".join(segment["text"] for segment in transcript["segments"])
            texts.append((text if transcript.pop("continued") else text.lstrip()).encode())
            details.append(json.dumps(transcript, ensure_ascii=False).encode())
        return {"TRANSCRIPTS": texts, "DETAILS": details}
