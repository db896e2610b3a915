"""Reads PEFT's LoRA adapters, and adds them to a traced pass."""

import re
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from torch.nn.functional import pad

from tidehorn.errors import TidehornError, explain
from tidehorn.models.layers import Layers
from tidehorn.models.sharding import Sharding
from tidehorn.operators import Linear, LowRank, Record
from tidehorn.program import ADAPTED
from tidehorn_build.checkpoint import download, naming, read_json, unpickle

ALIGNMENT = 16  # ranks; a product with any other count is slow


class Config(BaseModel):
    peft_type: Literal["LORA"]
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: Literal[False] = False
    fan_in_fan_out: Literal[False] = False
    layer_replication: None = None
    alora_invocation_tokens: None = None
    init_lora_weights: bool | str = True

    def scale(self, layer: str, rank: int) -> float:
        own = (alpha for pattern, alpha in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        return next(own, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


def read_adapter(source: str, base: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """A and the scaled B of each layer. `source` is a folder, which may be relative to `base`, or a hub id."""
    folder = local if (local := base / Path(source).expanduser()).exists() else download(source, "adapter_*")
    try:
        config = Config.model_validate(read_json(folder / "adapter_config.json"))
    except ValidationError as error:
        raise TidehornError(f"The adapter in {folder} is not supported: {explain(error)}") from None
    if str(config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq")):
        raise TidehornError(f"The adapter in {folder} changed its base model. Have PEFT save it as a plain LoRA.")
    path = pickled if (pickled := folder / "adapter_model.bin").exists() else folder / "adapter_model.safetensors"
    with naming(path):
        tensors = unpickle(path) if path == pickled else safetensors.torch.load_file(path)
    pairs = {}
    for key in [
        key for key in tensors if key.endswith(".lora_A.weight") and key.replace("lora_A", "lora_B") in tensors
    ]:
        layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        a, b = tensors.pop(key).float(), tensors.pop(key.replace("lora_A", "lora_B")).float()
        pairs[layer] = a, b * config.scale(layer, len(a))
    if tensors or not pairs:
        raise TidehornError(
            f"The adapter in {folder} must hold LoRA pairs alone, but has {next(iter(tensors), 'none')}"
        )
    return pairs


class Adapters:
    """A rewrite. Each adapted product gains a `LowRank` with all the adapters' ranks side by side."""

    def __init__(
        self, adapters: dict[str, dict[str, tuple[Tensor, Tensor]]], layers: Layers, sharding: Sharding
    ) -> None:
        self.adapters, self.layers, self.sharding = adapters, layers, sharding
        self.unused = {(name, layer) for name, pairs in adapters.items() for layer in pairs}

    def __call__(self, name: str, inputs: list[Tensor], records: list[Record]) -> None:
        for index, (operator, used, output) in reversed(list(enumerate(records))) if name.endswith(ADAPTED) else ():
            if isinstance(operator, Linear) and (weights := self._stack(self.layers.name_of(used[1]))):
                plain = torch.empty_like(output)
                records[index : index + 1] = (
                    (operator, used, plain),
                    (LowRank(), (used[0], plain, inputs[-1], *weights), output),
                )

    def _stack(self, weight: str) -> list[Tensor]:
        outputs, width = self.layers.weights[weight].meta.shape
        downs, ups, owners, start = [], [], [], 0
        for layer in weight.removesuffix(".weight").split("+"):
            shape = self.layers.tensors.shapes[f"{layer}.weight"]
            for number, (name, pairs) in enumerate(self.adapters.items(), 1):
                if layer in pairs:
                    a, b = (self.sharding.take(layer, part, (axis,)) for part, axis in zip(pairs[layer], (1, 0)))
                    if (len(b), *a.shape[1:]) != shape or b.shape[1] != len(a):
                        raise TidehornError(
                            f"Adapter {name} is for another model: its {layer} does not have shape {shape}"
                        )
                    self.unused.discard((name, layer))
                    downs.append(pad(a, (0, width - a.shape[1])))
                    ups.append((start, b))
                    owners += [number] * len(a)
            start += shape[0]
        if not owners:
            return []
        spare = -len(owners) % ALIGNMENT
        ranks, define = len(owners) + spare, self.layers.define

        def up() -> Tensor:
            return pad(torch.cat([pad(b, (0, 0, first, outputs - first - len(b))) for first, b in ups], 1), (0, spare))

        return [
            define(f"{weight}.lora_a", (ranks, width), lambda: pad(torch.cat(downs), (0, 0, 0, spare))),
            define(f"{weight}.lora_b", (outputs, ranks), up),
            define(f"{weight}.lora_owners", (ranks,), lambda: torch.tensor(owners + [-1] * spare), torch.int32),
        ]

    def check_all_used(self) -> None:
        for name, layer in sorted(self.unused):
            raise TidehornError(f"Adapter {name} changes {layer}, which is not a projection in this model's layers")
