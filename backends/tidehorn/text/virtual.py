"""Prompt tuning: a request brings the embeddings of some of its prompt's tokens."""

import numpy as np
from torch import Tensor

from tidehorn.decoding.sequence import PromptTap
from tidehorn.device import Device
from tidehorn.errors import RequestError
from tidehorn.mixers.lookup import EMBEDDINGS
from tidehorn.text.job import Job


def embed_virtual(job: Job, tokens: list[int], width: int, device: Device) -> PromptTap:
    """A tap for a prompt in which row n of the job's table is token -1 - n."""
    if len(job.prompt_embedding_table) != 2 * width * job.virtual_tokens:
        raise RequestError(f"the rows of prompt_embedding_table must be {width} wide, as this model is")
    table, ids = np.frombuffer(job.prompt_embedding_table, np.float16).reshape(-1, width), np.array(tokens)

    def tap(name: str, position: int, given: Tensor, embeddings: Tensor) -> None:
        if name == EMBEDDINGS:
            [places] = np.nonzero((own := ids[position : position + len(embeddings)]) < 0)
            embeddings[device.upload(places)] = device.upload(table[-1 - own[places]]).to(embeddings.dtype)

    return tap
