"""NAME_postprocess for text: the engine's pieces as the tensors that clients expect."""

from typing import Any

import numpy as np

from tidehorn.serving.adapter import Postprocess
from tidehorn.serving.tensors import SCORES, TEXT
from tidehorn.serving.text_options import scores
from tidehorn.text.job import Update


class TritonPythonModel(Postprocess):
    stage = TEXT.postprocess

    def present(self, result: bytes, wanted: set[str]) -> dict[str, Any]:
        update = Update.model_validate_json(result)
        pieces, rows = update.pieces, len(update.input_tokens)
        return ({} if wanted.isdisjoint(SCORES) else scores(pieces, rows)) | {
            "text_output": [piece.text.encode() for piece in pieces],
            "finish_reason": [piece.finish_reason.encode() for piece in pieces],
            "num_input_tokens": update.input_tokens,
            "num_output_tokens": np.reshape([piece.count for piece in pieces], (rows, -1)),
        }
