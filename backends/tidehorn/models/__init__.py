"""Model families. Each is one file, which says what its config holds, what its weights are called, and its passes."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from pydantic import ValidationError

from tidehorn.errors import TidehornError, explain
from tidehorn.models.family import FAMILIES, Family

for module in iter_modules(__path__):  # a family adds itself to FAMILIES
    import_module(f"{__name__}.{module.name}")


def recognise(config: dict[str, Any]) -> Family:
    kind = config.get("model_type")
    if kind is None and {"d_model", "n_layer", "vocab_size"} <= config.keys():  # an original Mamba config
        kind = config.get("ssm_cfg", {}).get("layer", "Mamba1").lower().removesuffix("1")
    if kind not in FAMILIES:
        raise TidehornError(
            f"Tidehorn does not build the architecture {kind!r}. It builds {', '.join(sorted(FAMILIES))}."
        )
    try:
        return FAMILIES[kind].model_validate(config)
    except ValidationError as error:
        raise TidehornError(f"The checkpoint's config.json is not supported: {explain(error)}") from None
