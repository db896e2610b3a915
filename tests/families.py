"""Small seeded models of every text family, with weights large enough that the context decides the output."""

import json
from copy import deepcopy

import peft
import torch

from benchmarks.checkpoints import random_model, write_text

SMALL = {"vocab_size": 700, "hidden_size": 64, "num_hidden_layers": 3}
DECODER = SMALL | {"intermediate_size": 88, "num_attention_heads": 4, "num_key_value_heads": 2}
DECODER |= {"max_position_embeddings": 512}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
GLM = DECODER | {"model_type": "glm", "head_dim": 32, "vocab_size": 1100, "rms_norm_eps": 1e-5, "pad_token_id": 0}
MAMBA2 = SMALL | {"model_type": "mamba2", "num_heads": 8, "head_dim": 16, "state_size": 16, "chunk_size": 16}
FAMILIES = {
    "llama": DECODER | {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 24}
    | {"rope_parameters": STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": DECODER | {"model_type": "mistral", "sliding_window": 20}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "qwen2": DECODER | {"model_type": "qwen2", "tie_word_embeddings": True}
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
    | {"rope_parameters": STRETCH | {"rope_type": "yarn"}},
    "qwen3": DECODER | {"model_type": "qwen3", "head_dim": 32},
    "chatglm2": GLM | {"rope_parameters": {"rope_type": "linear", "factor": 16.0, "rope_theta": 1e4}},
    "chatglm3": GLM | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    "mamba": SMALL | {"model_type": "mamba", "use_bias": True, "tie_word_embeddings": False},
    "mamba-original": SMALL | {"model_type": "mamba", "vocab_size": 704, "state_size": 4},
    "mamba2": MAMBA2 | {"n_groups": 2, "time_step_limit": (0.0, float("inf"))},
    "mamba2-original": MAMBA2 | {"n_groups": 1, "vocab_size": 704, "tie_word_embeddings": True},
}  # fmt: skip


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def write_family(name, folder):
    """Returns transformers' model."""
    model = random_model("cpu", torch.float32, **FAMILIES[name])
    for key, weight in model.named_parameters():
        if not key.endswith(("A_log", "dt_bias", "dt_proj.bias")):
            weight.data.normal_("norm" in key, 0.4 if "conv" in key else 0.03 if "backbone.emb" in key else 0.15)
    write_text(model, folder)
    if name == "chatglm2":
        edit_config(folder, rope_ratio=16)
    if name == "chatglm3":
        edit_config(folder, rope_ratio=50, _name_or_path="THUDM/chatglm3-6b-32k")
    if name.endswith("original"):
        (folder / "model.safetensors").unlink()
        (folder / "generation_config.json").unlink()
        weights = {key.replace("embeddings", "embedding"): value for key, value in model.state_dict().items()}
        torch.save(weights, folder / "pytorch_model.bin")
        mixer = {"layer": "Mamba2", "d_state": 16, "headdim": 16} if "2" in name else {"d_state": 4}
        config = {"d_model": 64, "n_layer": 3, "vocab_size": 690, "pad_vocab_size_multiple": 16, "ssm_cfg": mixer}
        (folder / "config.json").write_text(json.dumps(config | {"d_intermediate": 0}), encoding="utf-8")
    return model


def write_lora(model, folder, **options):
    """Saves a random adapter with PEFT, and returns PEFT's merged model."""
    adapted = peft.get_peft_model(deepcopy(model), peft.LoraConfig(init_lora_weights=False, **options))
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload()
