"""Reads the logits behind each token that the engine chooses, to compare with another implementation's."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sequence
from tidehorn.manifest import Formats
from tidehorn.network import Network
from tidehorn.quantised import GROUP
from tidehorn_build.quantisation import PRODUCTS


def decode_with_logits(decoder: Decoder, sequences: list[Sequence]) -> list[Tensor]:
    """Decodes them together, a step ahead as serving does, and gives each one's logits [tokens, vocabulary]."""
    scheduler, runner = decoder.scheduler, decoder.runner
    logits = defaultdict(list)
    for sequence in sequences:
        scheduler.add(sequence)
    previous = None
    while previous or scheduler.running or scheduler.waiting:
        step = scheduler.schedule()
        current = (step, runner.run(step)) if step.tokens else None
        for row, scores in zip(step.choosing, runner.logits[: len(step.choosing)].clone()):
            logits[row.sequence].append(scores)
        if previous:
            scheduler.finish(previous[0], previous[1].wait().tolist())
        previous = current
    return [torch.stack(logits[sequence][: len(sequence.output)]) for sequence in sequences]


def relative_error(result: Tensor, reference: Tensor) -> float:
    result, reference = result.double(), reference.to(result.device).double()
    return float((result - reference).norm() / reference.norm())


def round_weights(peer: Any, network: Network) -> Any:
    """Gives transformers' model the weights that the quantised build has, so that what differs is the arithmetic."""
    manifest = network.manifest
    *layers, (_, head) = (
        (name, layer)
        for name, layer in peer.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and not (layer.in_features % GROUP or name.endswith(("x_proj", "dt_proj")))
        and not (name.endswith("in_proj") and layer.out_features % 16)
    )
    own = manifest.formats.quantize
    wider = "int8" if own == "int4" else own
    kinds = [(layer, wider if re.search(r"encoder\.|encoder_attn.[kv]", name) else own) for name, layer in layers]
    for layer, kind in [*kinds, (head, None if own == "fp8" else wider)]:
        if kind:
            product = PRODUCTS[manifest.device][kind]
            rounded = product.decode(*product.encode(layer.weight.data, getattr(torch, manifest.dtype)))
            layer.weight = torch.nn.Parameter(rounded.to(layer.weight.dtype))
    return peer


def allowed_error(formats: Formats) -> float:
    """Both sides round to 16 bits, in different places, and transformers keeps its activations and caches in those."""
    inputs = 0.12 if formats.quantize == "fp8" else 0.05 * (bool(formats.quantize) and not torch.cuda.is_available())
    return 0.02 + inputs + {None: 0, "int8": 0.01, "fp8": 0.04}[formats.kv_cache]
