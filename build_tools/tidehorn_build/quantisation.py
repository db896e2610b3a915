"""Puts a traced pass in the formats that a recipe asks for, so that no family needs to know of them.

Every scale comes from the values that it scales, so there is nothing to calibrate.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

import torch
from torch import Tensor

from tidehorn.errors import TidehornError
from tidehorn.manifest import DeviceName, Formats
from tidehorn.models.layers import Layers, Weight
from tidehorn.operators import Linear, Neighbours, Record
from tidehorn.program import Program
from tidehorn.quantised import GROUP, CpuInt4Linear, CpuInt8Linear, Fp8Linear, Int4Linear, Int8Linear, PlanInt8Linear

Target = DeviceName | Literal["tensorrt"]  # the last is a GPU where every block runs as a plan
PRODUCTS: dict[Target, dict[str, Int8Linear]] = {
    "cuda": {"int8": Int8Linear(), "int4": Int4Linear(), "fp8": Fp8Linear()},
    "tensorrt": {"int8": PlanInt8Linear(), "int4": Int4Linear(), "fp8": Fp8Linear()},
    "cpu": {"int8": CpuInt8Linear(), "int4": CpuInt4Linear(), "fp8": Fp8Linear()},
}
NARROWEST = 256  # a smaller matrix saves no time, and in Mamba it is one that steers the scan
FP8_PRODUCTS = slice(4, -2)  # of a decoder, which leaves out about its first layer and its last MLP


def fits(weight: Tensor) -> bool:
    return min(weight.shape) >= NARROWEST and weight.shape[1] % GROUP == weight.shape[0] % 16 == 0


@lru_cache(1)  # the codes and the scales are asked for one after the other
def _encode(product: Int8Linear, make: Callable[[], Tensor], dtype: torch.dtype) -> list[Tensor]:
    weight = make().to("cuda" if torch.cuda.is_available() else "cpu")
    return [part.cpu() for part in product.encode(weight, dtype)]


def _quantised(record: Record, product: Int8Linear, layers: Layers) -> Record:
    _, (x, weight, bias), output = record
    source = layers.weights[name := layers.name_of(weight)]
    parts = product.encode(source.meta, layers.dtype)
    for index, (suffix, meta) in enumerate(zip(("codes", "scales"), parts)):
        make = partial(lambda index: _encode(product, source.make, layers.dtype)[index], index)
        layers.weights[f"{name}.{suffix}"] = Weight(meta, make)
    return product, (x, parts[0], bias, parts[1]), output


def quantise(
    formats: Formats, target: Target, layers: Layers, name: str, inputs: list[Tensor], records: list[Record]
) -> None:
    """Changes the records of the pass `name`."""
    settings = {"cache": formats.kv_cache, "state_dtype": formats.state_dtype}
    stems = {output for operator, _, output in records if isinstance(operator, Neighbours)}
    products = []
    for index, (operator, used, output) in enumerate(records):
        changes = {field: value for field, value in settings.items() if value and hasattr(operator, field)}
        records[index] = replace(operator, **changes), used, output
        if isinstance(operator, Linear) and used[0] not in stems and used[1] is not None and fits(used[1]):
            products.append(index)
    # Errors at a decoder's ends cost the most. So INT4's head has 8 bits, and FP8 spares the head too.
    # An encoder is bound by arithmetic, so 4 bits would cost it accuracy and gain it no speed.
    kind = "int8" if formats.quantize == "int4" and not name.startswith("decode") else formats.quantize
    for index in products[FP8_PRODUCTS] if kind == "fp8" and not name.startswith("encode") else products:
        if kind:
            records[index] = _quantised(records[index], PRODUCTS[target][kind], layers)


def check_applied(formats: Formats, programs: list[Program]) -> None:
    stages = [stage for program in programs for traced in program.passes.values() for stage in traced.stages]
    mixers = {field for stage in stages for field in getattr(stage, "settings", ())}
    if formats.kv_cache and "cache" not in mixers:
        raise TidehornError("This model keeps no keys and values, so kv_cache does not apply. Try state_dtype.")
    if formats.state_dtype and "state_dtype" not in mixers:
        raise TidehornError("This model has no recurrent state, so state_dtype does not apply. Try kv_cache.")
    products = {call.operator for program in programs for block in program.blocks.values() for call in block.calls}
    if formats.quantize and not any(name.endswith("Linear") for name in products - {"Linear"}):
        raise TidehornError(
            f"None of this model's matrices can be quantised: that takes sides of {NARROWEST} or more, "
            f"and a multiple of {GROUP} columns."
        )
