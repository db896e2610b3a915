"""Records a family's passes and cuts them into blocks at the mixers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import groupby

from torch import Tensor

from tidehorn.decoding.window import Reach
from tidehorn.mixers.base import Mixer, Stateful
from tidehorn.models.family import TOKENS, Family
from tidehorn.models.layers import Layers
from tidehorn.operators import RECORDS, Record
from tidehorn.program import ADAPTED, EXTRA, Block, BlockCall, Call, Pass, Program, Spec, State

Rewrite = Callable[[str, list[Tensor], list[Record]], None]  # takes a pass's name and inputs, and changes its records


def trace(family: Family, layers: Layers, page_size: int, rewrites: list[Rewrite], adapted: bool = False) -> Program:
    """Leaves in `layers` only the weights that the program reads."""
    program = Program(passes={}, blocks={}, states={})
    for name, (forward, specs) in family.passes().items():
        for suffix in ("", ADAPTED)[: 1 + adapted]:
            hidden = _Tracer(program, layers, page_size, name + suffix).trace(partial(forward, layers), specs, rewrites)
    _Tracer(program, layers, page_size, "head").trace(partial(family.head, layers), [hidden], rewrites)
    layers.check_all_claimed(family.spare_weights)
    stages = [stage for traced in program.passes.values() for stage in traced.stages]
    read = {name for stage in stages for name in (stage.weights if isinstance(stage, BlockCall) else stage.inputs)}
    attentions = [stage.settings for stage in stages if isinstance(stage, Call) and "window" in stage.settings]
    if attentions and all(each["window"] for each in attentions):
        program.reach = Reach(*(max(each[field] for each in attentions) for field in Reach._fields))
    layers.weights = {name: weight for name, weight in layers.weights.items() if name in read}
    return program


def _spec(value: Tensor) -> Spec:
    return Spec.of(value.dtype, value.shape[1:])


def _call(record: Record, names: dict[Tensor, str]) -> Call:
    operator, inputs, output = record
    return Call(
        operator=type(operator).__name__,
        settings=asdict(operator),
        inputs=[None if value is None else names[value] for value in inputs],
        output=names[output],
    )


class _Tracer:
    """Adds one pass to a program. Tensors hash by identity, so they are the keys."""

    def __init__(self, program: Program, layers: Layers, page_size: int, name: str) -> None:
        self.program, self.layers, self.page_size, self.name = program, layers, page_size, name

    def trace(self, forward: Callable[..., Tensor], specs: list[Spec], rewrites: list[Rewrite]) -> Spec:
        records: list[Record] = []
        RECORDS.set(records)
        inputs = [spec.empty(2, device="meta") for spec in specs]
        output = forward(*inputs)
        result = _spec(output)
        inputs += [TOKENS.empty(2, device="meta")] * self.name.endswith(ADAPTED)
        for rewrite in rewrites:
            rewrite(self.name, inputs, records)
        if not records:
            return result
        output = records[-1][2]

        self.weights = {weight.meta: name for name, weight in self.layers.weights.items()}
        values = [*inputs, *(made for _, _, made in records)]
        self.names = self.weights | {value: f"%{index}" for index, value in enumerate(values)}
        self.readers: dict[Tensor | None, set[Tensor | None]] = defaultdict(set, {output: {None}})
        for _, used, made in records:
            for value in used:
                self.readers[value].add(made)

        stages: list[BlockCall | Call] = []
        for mixers, run in groupby(records, lambda record: isinstance(record[0], Mixer)):
            group = list(run)
            stages += map(self._mixer, group) if mixers else [self._block(group)]
        names = [self.names[value] for value in inputs]
        self.program.passes[self.name] = Pass(inputs=names, stages=stages, output=self.names[output])
        return result

    def _mixer(self, record: Record) -> Call:
        mixer, inputs, _ = record
        if isinstance(mixer, Stateful):
            state = self.program.states[mixer.name] = mixer.state(self.page_size, *inputs)
            for key, entry in mixer.extras(state.entry, *inputs).items():
                self.program.states[mixer.name + EXTRA + key] = State(pool=state.pool, entry=entry)
        return _call(record, self.names)

    def _block(self, records: list[Record]) -> BlockCall:
        """Values get names local to the block, so that layers that do the same work come out equal."""
        made = {output: f"v{index}" for index, (_, _, output) in enumerate(records)}
        used = dict.fromkeys(value for _, values, _ in records for value in values if value is not None)
        inputs = [value for value in used if value not in made and value not in self.weights]
        weights = [value for value in used if value in self.weights]
        outputs = [value for value in made if self.readers[value] - made.keys()]
        local = dict(made)
        for prefix, values in ("x", inputs), ("w", weights), ("y", outputs):
            local |= {value: f"{prefix}{index}" for index, value in enumerate(values)}
        block = Block(
            inputs={local[value]: _spec(value) for value in inputs},
            weights={local[value]: Spec.of(value.dtype, value.shape) for value in weights},
            outputs={local[value]: _spec(value) for value in outputs},
            calls=[_call(record, local) for record in records],
        )
        own = {name: known for name, known in self.program.blocks.items() if name.startswith(f"{self.name}-")}
        name = next((name for name, known in own.items() if known == block), f"{self.name}-{len(own)}")
        self.program.blocks[name] = block
        return BlockCall(
            block=name,
            inputs=[self.names[value] for value in inputs],
            weights=[self.names[value] for value in weights],
            outputs=[self.names[value] for value in outputs],
        )
