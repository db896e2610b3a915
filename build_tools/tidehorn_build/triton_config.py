"""Writes the config.pbtxt and model.py of each Triton model in an ensemble."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import np_to_triton_dtype

from tidehorn.manifest import Manifest
from tidehorn.serving.tensors import SPEECH, TEXT, Port, Stage


def _tensors(ports: dict[str, Port], inputs: bool) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "data_type": "TYPE_" + np_to_triton_dtype(np.dtype(port.dtype)).replace("BYTES", "STRING"),
            "dims": port.dims,
            **({"optional": port.optional} if inputs else {}),
        }
        for name, port in ports.items()
    ]


def _write(folder: Path, inputs: dict[str, Port], outputs: dict[str, Port], **fields: Any) -> None:
    config = ModelConfig(name=folder.name, input=_tensors(inputs, True), output=_tensors(outputs, False), **fields)
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config), encoding="utf-8")


def write_stage(
    folder: Path,
    stage: Stage,
    max_batch_size: int,
    count: int = 1,
    decoupled: bool = False,
    queue: int = 0,
    **group: Any,
) -> None:
    _write(
        folder,
        stage.inputs,
        stage.outputs,
        backend="python",
        max_batch_size=max_batch_size,
        instance_group=[{"count": count, "kind": "KIND_CPU"} | group],
        model_transaction_policy={"decoupled": decoupled},
        # Only the batcher can bound a queue. It is kept from batching, or a long recording would hold up others.
        dynamic_batching={"preferred_batch_size": [1], "default_queue_policy": {"max_queue_size": queue}}
        if queue
        else None,
    )
    source = f"from tidehorn.serving.{stage.adapter} import TritonPythonModel  # noqa: F401\n"
    (folder / "1" / "model.py").write_text(source, encoding="utf-8")


def write_ensemble(repository: Path, manifest: Manifest) -> None:
    name, rows, cuda = manifest.name, manifest.limits.max_batch_size, manifest.device == "cuda"
    first, engine, last = ensemble = SPEECH if manifest.speech else TEXT
    write_stage(
        repository / f"{name}_preprocess",
        first,
        rows,
        count=(2 if manifest.speech else 1) * (2 if cuda else 1),
        queue=manifest.limits.max_queue_size,
    )
    # Triton starts an engine on each GPU. One with several ranks starts the rest itself.
    group: dict[str, Any] = {"kind": "KIND_GPU", "gpus": [0] * (manifest.ranks > 1)} if cuda else {}
    write_stage(repository / f"{name}_engine", engine, rows, 1, manifest.streaming, **group)
    write_stage(repository / f"{name}_postprocess", last, rows, decoupled=manifest.streaming)  # two would reorder

    links = [first.inputs, first.outputs, last.inputs, last.outputs]  # the tensors before, between and after the steps
    steps = [
        {
            "model_name": f"{name}_{role}",
            "model_version": -1,
            "input_map": {tensor: tensor for tensor in taken},
            "output_map": {tensor: tensor for tensor in given},
        }
        for role, (taken, given) in zip(ensemble._fields, pairwise(links))
    ]
    scheduling = {"step": steps}
    _write(
        repository / name, links[0], links[-1], platform="ensemble", max_batch_size=rows, ensemble_scheduling=scheduling
    )
