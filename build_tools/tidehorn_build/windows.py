"""Narrows a traced model's attention to sliding windows, with sinks."""

from dataclasses import replace
from itertools import cycle

from torch import Tensor

from tidehorn.errors import TidehornError
from tidehorn.mixers.attention import SelfAttention
from tidehorn.operators import Record


def narrow(windows: list[int], sinks: int, name: str, inputs: list[Tensor], records: list[Record]) -> None:
    """The layers take `windows` in turn. 0 leaves a layer as it is, and none gets a wider one than it has."""
    layers = [
        (index, op)
        for index, (op, used, _) in enumerate(records)
        if isinstance(op, SelfAttention) and used[1] is not None
    ]
    if name.startswith("decode") and not layers:
        raise TidehornError("attention_window needs a model with rotary attention: Llama, Mistral, Qwen or ChatGLM")
    for (index, attention), window in zip(layers, cycle(windows)):
        if window:
            narrowed = replace(attention, window=min(window, attention.window or window), sinks=sinks)
            records[index] = narrowed, *records[index][1:]
