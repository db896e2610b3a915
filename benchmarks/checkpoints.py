"""Checkpoints with seeded random weights, in real layouts. Their tokenizers are made up, so nothing is downloaded."""

import json
import re
import tempfile
from copy import deepcopy
from functools import cache
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import safetensors.torch
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from tidehorn_build.checkpoint import Checkpoint
from tidehorn_build.recipe import Recipe

WHISPER = {"model_type": "whisper", "vocab_size": 51866, "decoder_start_token_id": 50258}
WHISPER |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 50257)
WHISPER_LARGE = WHISPER | {
    "d_model": 1280,
    "encoder_layers": 32,
    "decoder_layers": 32,
    "encoder_attention_heads": 20,
    "decoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_ffn_dim": 5120,
    "num_mel_bins": 128,
}
WHISPER_TINY = WHISPER | {
    "d_model": 384,
    "encoder_layers": 4,
    "decoder_layers": 4,
    "encoder_attention_heads": 6,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "decoder_ffn_dim": 1536,
    "num_mel_bins": 80,
}
CHATGLM2_6B = {
    "model_type": "glm", "vocab_size": 65024, "hidden_size": 4096, "intermediate_size": 13696, "num_hidden_layers": 28,
    "num_attention_heads": 32, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "max_position_embeddings": 32768,
    "pad_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
LLAMA_8B: dict[str, Any] = {
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
}  # fmt: skip
SMOLLM_135M = LLAMA_8B | {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip
MAMBA_2_8B = {"model_type": "mamba", "vocab_size": 50280, "hidden_size": 2560, "num_hidden_layers": 64}
MAMBA_2_8B |= {"initializer_range": 0.02, "rescale_prenorm_residual": True}
MAMBA2_1_3B = MAMBA_2_8B | {
    "model_type": "mamba2", "vocab_size": 50288, "hidden_size": 2048, "num_hidden_layers": 48, "num_heads": 64,
    "n_groups": 1, "chunk_size": 32, "tie_word_embeddings": True,
}  # fmt: skip
WORDS = ["".join(letters) for letters in islice(product(ascii_lowercase, repeat=4), 200)]  # a token each
GLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn.q_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


_scratch = cache(tempfile.TemporaryDirectory)


def recipe(model: str, options: str, **defaults: Any) -> Recipe:
    """`options` is like quantize=int8,max_step_tokens=4096."""
    pairs = (option.split("=") for option in options.split(","))
    given = {key: int(value) if value.isdigit() else value for key, value in pairs}
    if count := given.pop("adapters", 0):  # that many random ones, which last as long as this process
        defaults["lora"] = {str(number): tempfile.mkdtemp(dir=_scratch().name) for number in range(int(count))}
        for folder in defaults["lora"].values():
            write_adapter(Checkpoint(Path(model)).shapes, Path(folder), rank=16)
    return Recipe.of(defaults | given | {"model": model}, "Wrong option")


def random_model(device: str, dtype: torch.dtype, model_type: str, **geometry: Any) -> Any:
    torch.manual_seed(0)
    kind = transformers.AutoModelForSpeechSeq2Seq if model_type == "whisper" else transformers.AutoModelForCausalLM
    with torch.device(device):
        return kind.from_config(transformers.AutoConfig.for_model(model_type, **deepcopy(geometry)), dtype=dtype).eval()


def write_tokenizer(folder: Path, words: int, specials: list[str]) -> None:
    """A byte-level tokenizer: the 256 bytes, then made-up words, then `specials`."""
    made_up = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *islice(made_up, words - 256)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=specials[0]).save_pretrained(folder)


def write_sentencepiece(folder: Path) -> None:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS * 9), model_prefix=folder / "tokenizer", model_type="bpe", vocab_size=1000,
        hard_vocab_limit=False, byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        minloglevel=2,
    )  # fmt: skip


def write_whisper(model: Any, folder: Path) -> None:
    """The vocabulary is laid out as large-v3's."""
    model.save_pretrained(folder)
    tasks = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    write_tokenizer(folder, 50257, [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *LANGUAGES, *tasks)])


def write_text(model: Any, folder: Path) -> None:
    if model.config.model_type == "glm":
        _write_chatglm(model, folder)
    else:
        model.save_pretrained(folder, max_shard_size="2GB")
        write_tokenizer(folder, model.config.vocab_size - 20, ["<|endoftext|>"])


def chatglm_name(name: str) -> str:
    return re.sub("|".join(GLM_NAMES), lambda match: GLM_NAMES[match[0]], re.sub("[kv]_proj", "q_proj", name))


def _write_chatglm(model: Any, folder: Path) -> None:
    """transformers' GLM is the same network as ChatGLM, under other names."""
    folder.mkdir(parents=True, exist_ok=True)
    own, config, files = model.state_dict(), model.config, dict[str, str]()
    names = [name for name in own if not re.search("[kv]_proj", name)]
    for index in range(7):
        shard = {"transformer.rotary_pos_emb.inv_freq": torch.zeros(32)} if index == 0 else {}
        for name in names[index::7]:
            parts = [name.replace("q_proj", f"{part}_proj") for part in "qkv"] if "q_proj" in name else [name]
            shard[chatglm_name(name)] = torch.cat([own[part] for part in parts]).cpu()
        file = f"pytorch_model-0000{index + 1}-of-00007.bin"
        torch.save(shard, folder / file)
        files |= dict.fromkeys(shard, file)
    fields = {
        "model_type": "chatglm",
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "padded_vocab_size": config.vocab_size,
        "num_attention_heads": config.num_attention_heads,
        "kv_channels": config.head_dim,
        "multi_query_attention": True,
        "multi_query_group_num": config.num_key_value_heads,
        "add_qkv_bias": True,
        "seq_length": config.max_position_embeddings,
    }
    (folder / "config.json").write_text(json.dumps(fields), encoding="utf-8")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8")
    write_sentencepiece(folder)


def write_adapter(shapes: dict[str, tuple[int, ...]], folder: Path, rank: int) -> None:
    """A random LoRA in PEFT's layout, on every projection among a checkpoint's weights."""
    pairs = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and ".layers." in name:
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            pairs[f"{layer}.lora_A.weight"] = torch.randn(rank, shape[1]).half() / shape[1] ** 0.5
            pairs[f"{layer}.lora_B.weight"] = torch.randn(shape[0], rank).half() / 100
    safetensors.torch.save_file(pairs, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": rank}), encoding="utf-8")
