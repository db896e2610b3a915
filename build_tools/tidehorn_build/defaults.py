"""Fills in what a recipe leaves out, and refuses what cannot work."""

import sys
from typing import Any

from tidehorn.device import require_cuda
from tidehorn.driver import has_gpu
from tidehorn.errors import TidehornError
from tidehorn.executors import plans
from tidehorn.manifest import DeviceName, DtypeName, ExecutorName, Limits
from tidehorn.models.family import Family
from tidehorn_build.recipe import Recipe

EXECUTORS: dict[DeviceName, ExecutorName] = {"cuda": "tensorrt", "cpu": "onnxruntime"}
USUAL_LENGTH = 32768  # more costs memory for each seat, so it has to be asked for
ENCODER_BATCH = 16  # windows; the encoder's matrix products gain nothing from more


def choose_target(recipe: Recipe) -> tuple[DeviceName, ExecutorName]:
    """Naming the device or the executor allows a build for a GPU that is not here, where the library can do that."""
    implied = [device for device, executor in EXECUTORS.items() if executor == recipe.executor]
    if recipe.device != "auto":
        device = recipe.device
        if implied and implied != [device]:
            raise TidehornError(f"--executor {recipe.executor} runs on --device {implied[0]}, not {device}")
    elif implied:
        [device] = implied
    elif has_gpu():
        require_cuda()
        device = "cuda"
    else:
        device = "cpu"
    executor = EXECUTORS[device] if recipe.executor == "auto" else recipe.executor
    if executor == "tensorrt" and not plans.is_rtx():
        require_cuda()
    return device, executor


def choose_dtype(recipe: Recipe, device: DeviceName, config: dict[str, Any]) -> DtypeName:
    if (recipe.dtype, device) == ("float32", "cuda") and (recipe.quantize or recipe.kv_cache):
        raise TidehornError("On a GPU, quantize and kv_cache need a dtype of float16 or bfloat16")
    if recipe.dtype != "auto":
        return recipe.dtype
    if device == "cpu":
        return "float32"
    return "bfloat16" if "bfloat16" in (config.get("dtype"), config.get("torch_dtype")) else "float16"


def choose_limits(recipe: Recipe, family: Family, device: DeviceName) -> Limits:
    batch = recipe.max_batch_size or (256 if device == "cuda" else 16)
    longest = family.context_length
    length = recipe.max_sequence_length or min(
        longest or sys.maxsize, max(USUAL_LENGTH, (recipe.max_input_length or 0) + 1)
    )
    step = 2048 if device == "cuda" and "encode" not in family.passes() else 512
    limits = Limits(
        max_batch_size=batch,
        max_input_length=recipe.max_input_length or length - 1,
        max_sequence_length=length,
        max_step_tokens=recipe.max_step_tokens or max(batch, step),
        page_size=recipe.page_size or (32 if longest else length),  # a recurrent model's pages hold nothing
        max_beam_width=recipe.max_beam_width or 8,
        memory_budget=recipe.memory_budget,
        **recipe.model_dump(include={"max_queue_size"}, exclude_none=True),
    )
    windows = recipe.attention_window or [0]
    if longest and length > longest and not (all(windows) and max(windows) + recipe.sink_tokens <= longest):
        raise TidehornError(f"max_sequence_length is {length}, but the model has only {longest} positions")
    if not 0 < limits.max_input_length < length:
        raise TidehornError(
            f"max_input_length ({limits.max_input_length}) must be under max_sequence_length ({length})"
        )
    if limits.max_step_tokens < batch:
        raise TidehornError(f"max_step_tokens ({limits.max_step_tokens}) must be at least max_batch_size ({batch})")
    return limits


def buckets(name: str, limits: Limits) -> list[int]:
    """The sizes that a pass is compiled for. Each is an optimisation profile and a CUDA graph.

    Under 64 tokens a block's time goes into reading its weights, so padding is nearly free and the sizes are sparse.
    """
    if name.startswith("encode"):
        return [size for size in (1, 2, 4, 8, ENCODER_BATCH) if size <= limits.max_batch_size]
    if name == "head":
        largest, sizes = limits.max_batch_size, [1, 16, *(64 << n for n in range(8))]
    else:
        largest, sizes = limits.max_step_tokens, [1, 16, 64, 96, *(m << n for n in range(7, 14) for m in (1, 2, 3))]
    return sorted({size for size in sizes if size < largest} | {largest})
