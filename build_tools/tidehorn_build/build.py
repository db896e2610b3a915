"""Turns a checkpoint into the four Triton models that serve it."""

from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from tidehorn.driver import has_gpu
from tidehorn.executors import onnx_path, plans
from tidehorn.manifest import Formats, Manifest, engine_folder
from tidehorn.memory import plan_capacity
from tidehorn.models import recognise
from tidehorn.models.layers import Layers
from tidehorn.models.whisper import Whisper
from tidehorn.program import buckets
from tidehorn_build import defaults, export, quantisation, staging, triton_config, tuning, vocabularies
from tidehorn_build.checkpoint import Checkpoint, locate
from tidehorn_build.openai_checkpoint import OpenAICheckpoint
from tidehorn_build.recipe import Recipe, check_name
from tidehorn_build.tracing import trace


def build(recipe: Recipe, name: str, repository: Path, listed: bool = False) -> Manifest:
    """A `listed` recipe comes from models.toml, and its paths are relative to that file."""
    check_name(name)
    device, executor = defaults.choose_target(recipe)
    console = Console(stderr=True, markup=False, highlight=False)
    console.print(f"Building {name} from {recipe.model} for {device}")
    base = repository if listed else Path()
    source = locate(recipe.model, base)
    checkpoint = OpenAICheckpoint(source) if source.is_file() else Checkpoint(source)
    family = recognise(checkpoint.config | {"chatglm_version": recipe.chatglm_version or checkpoint.chatglm_version()})
    dtype = defaults.choose_dtype(recipe, device, checkpoint.config)
    speech = isinstance(family, Whisper)
    tokenizer = vocabularies.locate_tokenizer(recipe.tokenizer, base, checkpoint, family)
    limits = defaults.choose_limits(recipe, family, device)
    layers = Layers(checkpoint, getattr(torch, dtype), limits.max_sequence_length)
    formats = Formats.model_validate(recipe.model_dump())
    program = trace(family, layers, limits.page_size, [partial(quantisation.quantise, formats, device, layers)])
    quantisation.check_applied(formats, program)
    if limits.memory_budget:  # one that is too small is refused now rather than at start-up
        weight_bytes = sum(weight.meta.nbytes for weight in layers.weights.values())
        plan_capacity(program.states, limits, weight_bytes, limits.memory_budget)
    sizes = {block: buckets(block.partition("-")[0], limits) for block in program.blocks}

    with staging.drafting(repository, name) as draft, Progress(console=console) as progress:
        folder = engine_folder(draft, name)
        manifest = Manifest(
            name=name,
            source=recipe.model,
            family=type(family).__name__,
            device=device,
            dtype=dtype,
            formats=formats,
            vocab_size=family.vocab_size,
            limits=limits,
            executors={block: dict.fromkeys(sizes[block], executor) for block in program.blocks},
            listing=recipe.model_dump(exclude_defaults=True) if listed else None,
            streaming=not speech if recipe.streaming is None else recipe.streaming,
            speech=vocabularies.write_speech(checkpoint, tokenizer, family, folder)
            if isinstance(family, Whisper)
            else None,
            text=None if speech else vocabularies.write_text(checkpoint, tokenizer, family, folder),
            weight_files=export.write_weights(progress.track(layers.weights.items(), description="Weights"), folder),
        )
        if executor != "torch":
            for key, block in progress.track(program.blocks.items(), description="ONNX"):
                export.write_onnx(block, onnx_path(folder, key))
        if executor == "tensorrt":
            for key, block in progress.track(program.blocks.items(), description="TensorRT plans"):
                onnx = onnx_path(folder, key)
                plans.plan_path(onnx).write_bytes(plans.Definition(block, onnx, sizes[key]).compile())
            if recipe.executor == "auto" and has_gpu():
                progress.add_task("Timing the executors", total=None)
                tuning.choose_executors(program, manifest, folder)
        program.write(folder)
        manifest.write(folder)
        triton_config.write_ensemble(draft, manifest)
    return manifest
