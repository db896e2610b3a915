"""Rewrites that turn a traced model into one rank's share of it."""

from itertools import accumulate

import torch
from torch import Tensor

from tidehorn.errors import TidehornError
from tidehorn.mixers.collectives import AllReduce, Receive, Send, SharedNorm
from tidehorn.models.layers import Layers
from tidehorn.models.sharding import Sharding
from tidehorn.operators import Add, Linear, Norm, Record


def join_shards(sharding: Sharding, layers: Layers, name: str, inputs: list[Tensor], records: list[Record]) -> None:
    number, count = sharding.shard
    for index, (operator, used, output) in reversed(list(enumerate(records))):
        cut = isinstance(operator, Linear | Norm) and sharding.cut(layers.name_of(used[1]))
        if cut and cut.axis == 1:
            part = torch.empty_like(output)
            records[index : index + 1] = (operator, used, part), (AllReduce(), (part,), output)
        elif cut and isinstance(operator, Norm) and (groups := sharding.norm_groups):
            norm = SharedNorm(operator.eps, number * groups // count, groups, cut.runs[0][0] // groups)
            records[index] = norm, used[:2], output


def _send(x: Tensor, target: int) -> Record:
    return Send(target), (x,), torch.empty_like(x)


def _receive(x: Tensor, source: int, positions: Tensor) -> Record:
    return Receive(source, x.shape[1], str(x.dtype).removeprefix("torch.")), (positions,), x


def keep_stage(tp: int, pp: int, rank: int, name: str, inputs: list[Tensor], records: list[Record]) -> None:
    """Stages meet after an addition to the residual, which is then all that is live, and have like weights."""
    if name == "head":
        records[:] = [] if rank else records
        return
    sizes = list(
        accumulate(used[1].nbytes if isinstance(op, Linear) and used[1] is not None else 0 for op, used, _ in records)
    )
    joints = [index for index, (operator, _, _) in enumerate(records) if isinstance(operator, Add)]
    ends = [0, *(min(joints, key=lambda at: abs(sizes[at] - sizes[-1] * stage / pp)) for stage in range(1, pp + 1))]
    if len(set(ends)) <= pp:
        raise TidehornError(f"This model has too few layers for pp = {pp}")
    stage, positions, last = rank // tp, inputs[1], (pp - 1) * tp
    first, end = ends[stage : stage + 2]
    entering, leaving, result = (records[index][2] for index in (first, end, -1))
    if rank:
        before = [_receive(entering, rank - tp if stage else 0, positions)]
    else:
        before = [records[0], *(_send(entering, shard) for shard in range(1, tp))]
    after = [_send(leaving, rank + tp)] if stage < pp - 1 else [_send(leaving, 0)] if rank == last > 0 else []
    if rank == 0 < last:
        after.append(_receive(result, last, positions))
    records[:] = before + records[first + 1 : end + 1] + after
