"""The tensors of every Triton model. The build writes each config.pbtxt from these, and the adapters read them.

Dimensions leave out the batch. An ensemble takes its first step's inputs and gives its last step's outputs.
A step's outputs feed the next step's inputs of the same name.
"""

from typing import Any, NamedTuple

import numpy as np

STRING = np.object_


class Port(NamedTuple):
    dtype: type[np.generic]
    dims: tuple[int, ...] = (1,)
    optional: bool = True


class Stage(NamedTuple):
    adapter: str  # its module in this package
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Ensemble(NamedTuple):
    preprocess: Stage
    engine: Stage
    postprocess: Stage


def required(dtype: Any, *dims: int) -> Port:
    return Port(dtype, dims or (1,), optional=False)


_JOBS = {"SAMPLES": required(np.int16, -1), "JOB": required(STRING)}
_RESULTS = {"RESULT": required(STRING), "TICKET": required(STRING)}

SPEECH = Ensemble(
    Stage(
        "speech_preprocess",
        {
            "AUDIO": Port(STRING),
            "WAV": Port(np.float32, (-1,)),
            "WAV_LENS": Port(np.int32),
            "TEXT_PREFIX": Port(STRING),
            "LANGUAGE": Port(STRING),
            "TASK": Port(STRING),
            "PROMPT": Port(STRING),
            "LORA_NAME": Port(STRING),
            "TIMESTAMPS": Port(STRING),
            "BEAM_WIDTH": Port(np.int32),
            "TEMPERATURE": Port(np.float32),
            "SEQUENTIAL": Port(np.bool_),
            "SKIP_SILENCE": Port(np.bool_),
            "MIN_TOKENS": Port(np.int32),
            "MAX_TOKENS": Port(np.int32),
            "STOP": Port(np.bool_),
        },
        _JOBS,
    ),
    Stage("speech_engine", _JOBS, _RESULTS),
    Stage("speech_postprocess", _RESULTS, {"TRANSCRIPTS": required(STRING), "DETAILS": required(STRING)}),
)


def _scalars(dtype: Any, *names: str) -> dict[str, Port]:
    return dict.fromkeys(names, Port(dtype))


TEXT_OPTIONS = (
    _scalars(np.int32, "max_tokens", "min_tokens", "min_length", "end_id", "pad_id", "top_k")
    | _scalars(np.int32, "beam_width", "num_return_sequences")
    | _scalars(np.uint64, "seed", "random_seed")
    | _scalars(np.float32, "temperature", "top_p", "length_penalty")
    | _scalars(np.float32, "repetition_penalty", "presence_penalty", "frequency_penalty")
    | _scalars(np.bool_, "stream", "exclude_input_in_output", "return_log_probs")
    | _scalars(np.bool_, "return_num_input_tokens", "return_num_output_tokens")
    | _scalars(np.bool_, "return_context_logits", "return_generation_logits")
    | _scalars(STRING, "lora_name", "guided_decoding_guide_type", "guided_decoding_guide")
    | _scalars(np.int32, "prompt_vocab_size", "num_draft_tokens")
    | {"lora_task_id": Port(np.uint64), "draft_input_ids": Port(np.int32, (-1,))}
    | {"prompt_embedding_table": Port(np.float16, (-1, -1))}
)
_TEXT_JOBS = {"JOB": Port(STRING), "ARRIVAL": Port(np.float64)}
SCORES = {"cum_log_probs": required(np.float32, -1), "output_log_probs": required(np.float32, -1, -1)}
SCORES |= {"context_logits": required(np.float32, -1, -1), "generation_logits": required(np.float32, -1, -1, -1)}

TEXT = Ensemble(
    Stage(
        "text_preprocess",
        _scalars(STRING, "text_input", "messages")
        | dict.fromkeys(("stop_words", "bad_words", "embedding_bias_words"), Port(STRING, (-1,)))
        | {"embedding_bias_weights": Port(np.float32, (-1,)), "stop": Port(np.bool_)}
        | TEXT_OPTIONS,
        _TEXT_JOBS,
    ),
    Stage(
        "text_engine",
        _TEXT_JOBS
        | {"input_ids": Port(np.int32, (-1,))}
        | _scalars(np.int32, "input_lengths", "request_output_len")
        | _scalars(np.bool_, "streaming", "stop")
        | TEXT_OPTIONS,
        _RESULTS | {"output_ids": required(np.int32, -1, -1), "sequence_length": required(np.int32, -1)} | SCORES,
    ),
    Stage(
        "text_postprocess",
        _RESULTS,
        dict.fromkeys(("text_output", "finish_reason"), required(STRING, -1))
        | SCORES
        | {"num_input_tokens": required(np.int32), "num_output_tokens": required(np.int32, -1)},
    ),
)

ECHO = Stage("echo", {"NUMBERS": required(np.float32, -1)}, {"DOUBLED": required(np.float32, -1)})
