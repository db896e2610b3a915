"""Turns a checkpoint into the four Triton models that serve it."""

from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from tidehorn.driver import has_gpu
from tidehorn.errors import TidehornError
from tidehorn.executors import onnx_path, plans
from tidehorn.manifest import DRAFT, DeviceName, ExecutorName, Formats, Manifest, engine_folder, rank_folder
from tidehorn.memory import plan_capacity
from tidehorn.models import recognise
from tidehorn.models.layers import Layers
from tidehorn.models.sharding import Shard, ShardedTensors, Sharding
from tidehorn.models.whisper import Whisper
from tidehorn.program import Program
from tidehorn.text.vocabulary import Vocabulary
from tidehorn_build import (
    defaults,
    export,
    parallel,
    quantisation,
    staging,
    triton_config,
    tuning,
    vocabularies,
    windows,
)
from tidehorn_build.adapters import Adapters, read_adapter
from tidehorn_build.checkpoint import Checkpoint, locate
from tidehorn_build.openai_checkpoint import OpenAICheckpoint
from tidehorn_build.recipe import Recipe, check_name
from tidehorn_build.tracing import Rewrite, trace


class _Model:
    """A recipe with its defaults filled in, and each rank traced. Nothing is written yet."""

    def __init__(self, recipe: Recipe, base: Path, target: tuple[DeviceName, ExecutorName]) -> None:
        self.recipe, self.formats = recipe, Formats.model_validate(recipe.model_dump())
        self.device, self.executor = target
        source = locate(recipe.model, base)
        checkpoint = self.checkpoint = OpenAICheckpoint(source) if source.is_file() else Checkpoint(source)
        version = recipe.chatglm_version or checkpoint.chatglm_version()
        self.family = recognise(checkpoint.config | {"chatglm_version": version})
        if isinstance(self.family, Whisper) and (recipe.draft or recipe.pp > 1):
            raise TidehornError(f"Whisper cannot be built with {'draft' if recipe.draft else 'pp'}. Text models can.")
        self.dtype = defaults.choose_dtype(recipe, self.device, checkpoint.config)
        self.tokenizer = vocabularies.locate_tokenizer(recipe.tokenizer, base, checkpoint, self.family)
        self.limits = defaults.choose_limits(recipe, self.family, self.device)
        self.adapters = {name: read_adapter(source, base) for name, source in recipe.lora.items()}
        self.ranks = [self._trace(rank) for rank in range(recipe.ranks)]
        quantisation.check_applied(self.formats, [program for program, _ in self.ranks])
        for program, layers in self.ranks:
            # Pages are handed out for all ranks at once, so they follow the one that looks back furthest.
            reaches = [other.reach for other, _ in self.ranks if other.states]
            program.reach = max(reaches, key=lambda reach: reach.window or float("inf"))
            if budget := self.limits.memory_budget:  # one that is too small is refused now rather than at start-up
                plan_capacity([program], self.limits, sum(each.meta.nbytes for each in layers.weights.values()), budget)

    def _trace(self, rank: int) -> tuple[Program, Layers]:
        recipe = self.recipe
        sharding = self.family.shard(Shard(rank % recipe.tp, recipe.tp)) if recipe.tp > 1 else Sharding()
        tensors = ShardedTensors(self.checkpoint, sharding)
        layers = Layers(tensors, getattr(torch, self.dtype), self.limits.max_sequence_length)
        adapters = Adapters(self.adapters, layers, sharding)
        target: quantisation.Target = "tensorrt" if recipe.executor == "tensorrt" else self.device
        steps: list[tuple[Rewrite, object]] = [  # in order, and whether each applies
            (partial(parallel.join_shards, sharding, layers), recipe.tp > 1),
            (partial(windows.narrow, recipe.attention_window, recipe.sink_tokens), any(recipe.attention_window)),
            (adapters, True),
            (partial(quantisation.quantise, self.formats, target, layers), True),
            (partial(parallel.keep_stage, recipe.tp, recipe.pp, rank), recipe.ranks > 1),
        ]
        rewrites = [rewrite for rewrite, applies in steps if applies]
        family = self.family.model_copy(update=sharding.config)
        program = trace(family, layers, self.limits.page_size, rewrites, bool(self.adapters))
        adapters.check_all_used()
        return program, layers

    def write(self, name: str, folder: Path, listed: bool, progress: Progress) -> Manifest:
        """Gives rank 0's manifest."""
        recipe, family, given = self.recipe, self.family, (self.checkpoint, self.tokenizer)
        folder.mkdir(exist_ok=True)
        speech = vocabularies.write_speech(*given, family, folder) if isinstance(family, Whisper) else None
        shared = Manifest(
            name=name,
            source=recipe.model,
            family=type(family).__name__,
            device=self.device,
            dtype=self.dtype,
            formats=self.formats,
            vocab_size=family.vocab_size,
            limits=self.limits,
            streaming=not speech if recipe.streaming is None else recipe.streaming,
            executors={},
            weight_files=[],
            adapters=list(self.adapters),
            draft=recipe.draft,
            tp=recipe.tp,
            pp=recipe.pp,
            listing=recipe.model_dump(exclude_defaults=True) if listed else None,
            speech=speech,
            text=None if speech else vocabularies.write_text(*given, family, folder),
        )
        for rank, (program, layers) in enumerate(self.ranks):
            self._write_rank(shared.model_copy(), program, layers, rank_folder(folder, rank), progress)
        return Manifest.read(folder)

    def _write_rank(
        self, manifest: Manifest, program: Program, layers: Layers, folder: Path, progress: Progress
    ) -> None:
        folder.mkdir(exist_ok=True)
        sizes = {block: defaults.buckets(block.partition("-")[0], self.limits) for block in program.blocks}
        manifest.executors = {block: dict.fromkeys(sizes[block], self.executor) for block in program.blocks}
        manifest.weight_files = export.write_weights(
            progress.track(layers.weights.items(), description="Weights"), folder
        )
        if self.executor != "torch":
            for key, block in progress.track(program.blocks.items(), description="ONNX"):
                export.write_onnx(block, onnx_path(folder, key))
        if self.executor == "tensorrt":
            for key, block in progress.track(program.blocks.items(), description="TensorRT plans"):
                onnx = onnx_path(folder, key)
                plans.plan_path(onnx).write_bytes(plans.Definition(block, onnx, sizes[key]).compile())
            if self.recipe.executor == "auto" and has_gpu():
                progress.add_task("Timing the executors", total=None)
                tuning.choose_executors(program, manifest, folder)
        program.write(folder)
        manifest.write(folder)

    def draft(self, base: Path) -> "_Model":
        """It has this model's seats and pages, so it takes its limits."""
        shared = self.recipe.model_dump(include={"executor", "tokenizer"})
        limits = self.limits.model_dump(include={"max_batch_size", "max_step_tokens", "page_size"})
        draft = _Model(
            Recipe.model_validate(shared | limits | {"model": self.recipe.draft}), base, (self.device, self.executor)
        )
        if isinstance(draft.family, Whisper) or draft.family.vocab_size != self.family.vocab_size:
            raise TidehornError(
                f"The draft model must be a text model with {self.family.vocab_size} tokens, as its target has"
            )
        return draft


def build(recipe: Recipe, name: str, repository: Path, listed: bool = False) -> Manifest:
    """A `listed` recipe comes from models.toml, and its paths are relative to that file."""
    check_name(name)
    console = Console(stderr=True, markup=False, highlight=False)
    target = defaults.choose_target(recipe)
    console.print(f"Building {name} from {recipe.model} for {target[0]}")
    base = repository if listed else Path()
    model = _Model(recipe, base, target)
    draft = model.draft(base) if recipe.draft else None
    with staging.drafting(repository, name) as staged, Progress(console=console) as progress:
        manifest = model.write(name, folder := engine_folder(staged, name), listed, progress)
        if draft:
            draft.write(name, folder / DRAFT, False, progress)
            if Vocabulary.open(folder).spellings != Vocabulary.open(folder / DRAFT).spellings:
                raise TidehornError(f"The draft model {recipe.draft} has another tokenizer than {recipe.model}")
        triton_config.write_ensemble(staged, manifest)
    return manifest
