"""Reads the logits behind each token that the engine chooses, to compare with another implementation's."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from benchmarks.checkpoints import chatglm_name
from tidehorn.decoding.decoder import Decoder
from tidehorn.decoding.sequence import Sequence
from tidehorn.manifest import Formats
from tidehorn.network import Network
from tidehorn.operators import Operator
from tidehorn.program import BlockCall
from tidehorn.quantised import Int8Linear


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
        runner.fill_logits(step)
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
    """Gives transformers' model the weights that the build quantised, so that what differs is the arithmetic."""
    program, products = network.program, dict[str, Any]()
    for name, traced in program.passes.items():
        for stage in (stage for stage in traced.stages if isinstance(stage, BlockCall)):
            block = program.blocks[stage.block]
            for call in block.calls:
                if isinstance(product := Operator.of(call), Int8Linear):
                    codes = stage.weights[list(block.weights).index(call.inputs[1] or "")]
                    layers = ["head"] if name == "head" else codes.removesuffix(".weight.codes").split("+")
                    products |= dict.fromkeys(layers, product)
    for name, layer in peer.named_modules():
        own = chatglm_name(name) if peer.config.model_type == "glm" else name
        if used := products.get("head" if layer is peer.get_output_embeddings() else own):
            rounded = used.decode(*used.encode(layer.weight.data, getattr(torch, network.manifest.dtype)))
            layer.weight = torch.nn.Parameter(rounded.to(layer.weight.dtype))
    return peer


def allowed_error(formats: Formats) -> float:
    """Both sides round to 16 bits, in different places, and transformers keeps its activations and caches in those."""
    inputs = 0.12 if formats.quantize == "fp8" else 0.05 * (bool(formats.quantize) and not torch.cuda.is_available())
    return 0.02 + inputs + {None: 0, "int8": 0.01, "fp8": 0.04}[formats.kv_cache]
