"""A built model, loaded: its weights, its mixers' state, and its passes ready to run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from tidehorn.device import Device
from tidehorn.errors import readable
from tidehorn.executors import Executor, onnx_path, open_executor
from tidehorn.locks import locked
from tidehorn.manifest import DRAFT, ExecutorName, Manifest
from tidehorn.memory import Capacity, plan_capacity
from tidehorn.mixers.base import Batch, Stateful
from tidehorn.operators import Operator
from tidehorn.program import EXTRA, BlockCall, Call, Pass, Program, bucket_for

FINEST = 128  # tokens between two sizes, which is a tile of a matrix product
Tap = Callable[[str, Tensor, Tensor], None]  # is shown each named mixer's name, first input and output


class Stage(NamedTuple):
    run: Callable[..., Sequence[Tensor]]  # takes the batch, then the inputs
    inputs: Sequence[str | None]
    outputs: Sequence[str]
    spent: list[str]  # values that no later stage reads
    state: str | None = None


class Network:
    def __init__(self, folder: Path, device: Device, capacity: Capacity | None = None) -> None:
        """A draft model, and a rank other than 0, are given their `capacity`."""
        self.folder, self.device = folder, device
        self.manifest = Manifest.read(folder)
        self.program = Program.read(folder)
        if "fp8" in (self.manifest.formats.quantize, self.manifest.formats.kv_cache):
            device.require_fp8()
        self.executors = self._open_executors()
        # Triton loads models at once, and two that both saw the same free memory would both claim it.
        with locked(folder.parents[1]):
            self.weights = self._load_weights()
            self.capacity = capacity or self._plan_capacity()
            self._allocate_states()
            self.draft = Network(folder / DRAFT, device, self.capacity) if self.manifest.draft else None
        self._stages = {name: self._link(traced) for name, traced in self.program.passes.items()}

    def _plan_capacity(self) -> Capacity:
        programs = [self.program, *([Program.read(self.folder / DRAFT)] if self.manifest.draft else [])]
        to_come = sum(path.stat().st_size for path in self.folder.glob(f"{DRAFT}/*.safetensors"))
        loaded = sum(weight.nbytes for weight in self.weights.values())
        return plan_capacity(programs, self.manifest.limits, loaded + to_come, self.device.free_bytes() - to_come)

    def _open_executors(self) -> dict[tuple[str, ExecutorName], Executor]:
        def open_one(block: str, executor: ExecutorName) -> Executor:
            onnx, by_size = onnx_path(self.folder, block), self.manifest.executors[block]
            return open_executor(executor, self.program.blocks[block], onnx, by_size, self.device)

        wanted = {(block, name) for block, by_size in self.manifest.executors.items() for name in by_size.values()}
        with ThreadPoolExecutor() as threads:  # opening a plan can compile kernels for many seconds
            opening = {key: threads.submit(open_one, *key) for key in wanted}
            return {key: future.result() for key, future in opening.items()}

    def _load_weights(self) -> dict[str, Tensor]:
        weights = {}
        for name in self.manifest.weight_files:
            with readable(self.folder / name):
                weights.update(safetensors.torch.load_file(self.folder / name, device=str(self.device.torch)))
        return weights

    def _allocate_states(self) -> None:
        """Like states are one tensor [layers, entries, ...]. Unwritten, it takes no CPU memory until it is used."""
        names = defaultdict(list)
        for name, state in self.program.states.items():
            names[state].append(name)
        self._stacks = {
            state: state.entry.empty(len(alike), getattr(self.capacity, state.pool) + 1, device=self.device.torch)
            for state, alike in names.items()
        }
        self.states = {name: layer for state, alike in names.items() for name, layer in zip(alike, self._stacks[state])}

    def sizes(self, name: str) -> list[int]:
        """The sizes that a pass is padded to: its buckets, and finer ones inside those where no plan fixes a shape."""
        blocks = [by_size for block, by_size in self.manifest.executors.items() if block.startswith(f"{name}-")]
        sizes = list(blocks[0])
        for low, high in pairwise(blocks[0]):
            if all(by_size[high] != "tensorrt" for by_size in blocks):
                gap = max(FINEST, 1 << low.bit_length() >> 4)
                sizes += range(low + gap, high, gap)
        return sorted(sizes)

    def extras(self, mixer: str) -> dict[str, Tensor]:
        """The tensors that a mixer keeps beside its state."""
        own = mixer + EXTRA
        return {name.removeprefix(own): state for name, state in self.states.items() if name.startswith(own)}

    def copy_entries(self, pool: str, targets: Tensor, sources: Tensor) -> None:
        for state, stack in self._stacks.items():
            if state.pool == pool:
                stack.view(torch.uint8)[:, targets] = stack.view(torch.uint8)[:, sources]

    def _link_block(self, call: BlockCall) -> Callable[..., Sequence[Tensor]]:
        weights = [self.weights[name] for name in call.weights]
        by_size = self.manifest.executors[call.block]
        sizes = list(by_size)
        bound = {name: self.executors[call.block, name].bind(weights) for name in set(by_size.values())}
        return lambda batch, *inputs: bound[by_size[bucket_for(len(inputs[0]), sizes)]](*inputs)

    def _link_mixer(self, call: Call) -> Callable[..., Sequence[Tensor]]:
        mixer = Operator.of(call)
        form = mixer.tuned if self.device.tuned else mixer.plain
        if isinstance(mixer, Stateful):
            state, extras = self.states[mixer.name], self.extras(mixer.name)
            return lambda batch, *inputs: [form(batch, state, *inputs, **extras)]
        return lambda batch, *inputs: [form(*inputs)]

    def _link(self, traced: Pass) -> list[Stage]:
        stages = []
        needed = {traced.output, *self.weights}
        for call in reversed(traced.stages):
            spent = list({name for name in call.inputs if name} - needed)
            needed.update(spent)
            if isinstance(call, BlockCall):
                stages.append(Stage(self._link_block(call), call.inputs, call.outputs, spent))
            else:
                stages.append(
                    Stage(self._link_mixer(call), call.inputs, [call.output], spent, call.settings.get("name"))
                )
        return stages[::-1]

    @torch.inference_mode()  # without autograd's records, a lone token takes the CPU 6% less time
    def run(self, name: str, batch: Batch | None, *inputs: Tensor, tap: Tap | None = None) -> Tensor:
        traced = self.program.passes[name]
        values = self.weights | dict(zip(traced.inputs, inputs))
        for stage in self._stages[name]:
            arguments: list[Any] = [values[key] if key else None for key in stage.inputs]
            values.update(zip(stage.outputs, stage.run(batch, *arguments)))
            if tap and stage.state:
                tap(stage.state, arguments[0], values[stage.outputs[0]])
            for key in stage.spent:
                del values[key]
        return values[traced.output]
