"""What a model repository holds, and bringing it in line with its models.toml."""

import json
from itertools import groupby
from pathlib import Path

from tidehorn.manifest import Manifest, engine_folder
from tidehorn_build import staging
from tidehorn_build.recipe import read_listing


def built_models(repository: Path) -> list[Manifest]:
    return [Manifest.read(path.parent) for path in sorted(repository.glob("*_engine/1/manifest.json"))]


def describe(repository: Path, manifest: Manifest) -> str:
    folder = engine_folder(repository, manifest.name)
    size = sum((folder / name).stat().st_size for name in manifest.weight_files)
    settings = manifest.model_dump(
        include={"device", "dtype", "streaming", "adapters", "draft", "tp", "pp"}, exclude_defaults=True
    )
    settings |= manifest.formats.model_dump(exclude_none=True) | manifest.limits.model_dump(exclude_none=True)
    lines = [f"{manifest.name}: {manifest.family} from {manifest.source}, {size / 2**30:.2f} GiB of weights"]
    lines += [f"  {key} = {json.dumps(value)}" for key, value in settings.items()]
    blocks = json.loads((folder / "program.json").read_bytes())["blocks"]  # `Program` would import PyTorch
    for block, by_size in manifest.executors.items():
        lines.append(f"  {block}: {' '.join(call['operator'] for call in blocks[block]['calls'])}")
        for executor, sizes in groupby(by_size, by_size.__getitem__):
            lines.append(f"    {executor} for {', '.join(map(str, sizes))}")
    return "\n".join(lines)


def build_listed(repository: Path) -> None:
    """Builds the entries that are missing or have been edited. A model built by hand under the same name is kept."""
    staging.recover(repository)
    for name, recipe in read_listing(repository).items():
        if staging.is_built(repository, name):
            listing = Manifest.read(engine_folder(repository, name)).listing
            wanted = recipe.model_dump(exclude_defaults=True)
            # The order of the adapters gives them their ids.
            if listing is None or (listing == wanted and list(listing.get("lora", ())) == list(recipe.lora)):
                continue
        from tidehorn_build.build import build  # imports PyTorch, which a warm start does without

        build(recipe, name, repository, listed=True)
