"""Other programs, timed on the same work with no server in between. Each but transformers is installed by hand."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.hardware import seconds
from benchmarks.text import ALONE, DECODING, LOADED, LONG, SHORT, TOKENS
from benchmarks.workload import Figures, Workload


def mamba_ssm(workload: Workload) -> Figures:
    """The authors' package, with its Triton kernels in CUDA graphs.

    Mamba's prompt kernel is CUDA C++, so that model is timed on one-token prompts, with the plain scan in its place.
    """
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel
    from mamba_ssm.modules import mamba_simple
    from mamba_ssm.ops.selective_scan_interface import selective_scan_ref
    from mamba_ssm.utils.generation import update_graph_cache

    mamba_simple.selective_scan_fn = selective_scan_ref
    sizes = [workload.geometry[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size")]
    second = workload.geometry["model_type"] == "mamba2"
    config = MambaConfig(sizes[0], 0, *sizes[1:], ssm_cfg={"layer": "Mamba2", "chunk_size": TOKENS} if second else {})
    model = MambaLMHeadModel(config, device=workload.device, dtype=workload.dtype)

    def rate(rows: int, length: int, tokens: int) -> float:
        ids = torch.randint(sizes[2], (rows, length if second else 1), device=workload.device)
        end = ids.shape[1] + tokens

        def warm() -> None:
            model._decoding_cache = update_graph_cache(model, None, rows, ids.shape[1], end)
            model.generate(ids, ids.shape[1] + 2, cg=True)

        return rows * tokens / seconds(lambda: model.generate(ids, end, cg=True), repeats=1, warm=warm)

    figures = {DECODING: rate(workload.batch, SHORT, LONG), ALONE: rate(1, TOKENS, TOKENS)}
    return figures | ({LOADED: rate(workload.batch, TOKENS, TOKENS)} if second else {})


def _write_gguf(workload: Workload, path: Path) -> None:
    import gguf

    model, writer = workload.make_peer(), gguf.GGUFWriter(path, "llama")
    config = model.config
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight.data.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(workload: Workload) -> Figures:
    """Q8_0, through the `llama-batched-bench` on PATH, with and without its flash attention."""
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(workload, path := Path(folder, "model.gguf"))
        options = f"-npp {TOKENS} -ntg {TOKENS} -npl 1,{workload.batch} -c {2 * TOKENS * workload.batch}"
        command = f"llama-batched-bench {options} -t {torch.get_num_threads()} --output-format jsonl -m".split()
        outputs = [
            subprocess.check_output([*command, str(path), "-fa", flash], stderr=subprocess.DEVNULL)
            for flash in ("on", "off")
        ]
    runs = [json.loads(line) for line in b"".join(outputs).splitlines() if line.startswith(b"{")]
    return {
        measure: max(rows * TOKENS / run["t"] for run in runs if run["pl"] == rows)
        for measure, rows in ((ALONE, 1), (LOADED, workload.batch))
    }


PEERS: dict[str, Callable[[Workload], Figures]] = {
    "transformers": lambda workload: workload.time_transformers(compiled=False),
    "transformers-compiled": lambda workload: workload.time_transformers(compiled=True),
    "mamba-ssm": mamba_ssm,
    "llama.cpp": llama_cpp,
}
