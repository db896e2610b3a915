"""The inputs and outputs that the text ensemble and its engine share."""

from itertools import groupby
from typing import Any

import numpy as np

from tidehorn.errors import RequestError
from tidehorn.serving.adapter import Arrays, padded, text
from tidehorn.serving.tensors import TEXT_OPTIONS
from tidehorn.text.job import Piece


def strings(row: Arrays, name: str) -> list[str]:
    return [text(name, content) for content in row.get(name, ())]


def options(row: Arrays) -> dict[str, Any]:
    """Fields of a `Job`."""
    # The token counts always come back, so asking for them changes nothing.
    given = {name: row[name] for name in TEXT_OPTIONS.keys() & row.keys() if "return_num" not in name}
    table, drafts = given.pop("prompt_embedding_table", None), given.pop("draft_input_ids", None)
    fields: dict[str, Any] = {
        name: text(name, value[0]) if value.dtype == object else value.item() for name, value in given.items()
    }
    size = fields.pop("prompt_vocab_size", None)
    if size is not None and not 0 <= size <= (0 if table is None else len(table)):
        raise RequestError(f"prompt_vocab_size is {size}, which prompt_embedding_table does not have the rows for")
    if table is not None and (table := table[:size]).size:
        if not np.isfinite(table).all():
            raise RequestError("prompt_embedding_table has values that are not finite")
        fields |= {"virtual_tokens": len(table), "prompt_embedding_table": table.tobytes()}
    if drafts is not None:  # a negative id ends a draft
        fields["drafts"] = [list(run) for real, run in groupby(drafts.tolist(), lambda token: token >= 0) if real]
    for name, older in ("min_tokens", "min_length"), ("seed", "random_seed"):
        if name in fields:
            fields.pop(older, None)
    return fields


def scores(pieces: list[Piece], rows: int) -> dict[str, Any]:
    """The outputs that they share. Logits are padded with zeros."""
    outputs = {
        "cum_log_probs": np.reshape([piece.cum_log_prob for piece in pieces], (rows, -1)),
        "output_log_probs": padded([piece.log_probs for piece in pieces], rows),
    }
    for name, own, leading in (
        ("context_logits", pieces[:: len(pieces) // rows], (rows,)),
        ("generation_logits", pieces, (rows, len(pieces) // rows)),
    ):
        parts = [np.frombuffer(getattr(piece, name), np.float32) for piece in own]
        longest, width = max(map(len, parts)), max(piece.vocab_size for piece in own)
        logits = np.zeros((len(parts), longest), np.float32)
        for target, part in zip(logits, parts):
            target[: len(part)] = part
        outputs[name] = logits.reshape(*leading, longest // (width or 1), width)
    return outputs
