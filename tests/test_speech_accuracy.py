"""Real checkpoints on real speech, through the real server, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import CLIP, built, checkpoint, whisper_oracle, word_error_rate
from tidehorn_build.server import serving
from tidehorn_client import Client


def transcribe_all(server, model, paths, **options):
    with Client(server.grpc) as client, ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda path: client.transcribe(path, model, **options), paths))


def tokens_of(transcripts):
    return [[token for segment in transcript.segments for token in segment.tokens] for transcript in transcripts]


@pytest.mark.parametrize("options", [{}, {"language": "en"}, {"language": "de", "task": "translate"}])
def test_tiny_gives_transformers_tokens_for_the_bundled_clip(server, options):
    expected, _ = whisper_oracle(checkpoint("openai/whisper-tiny"), [CLIP], **options)
    assert tokens_of(transcribe_all(server, "tiny", [CLIP], **options)) == expected


def test_tiny_gives_transformers_tokens_alone_and_many_at_once(server, librispeech, full):
    paths = [clip["path"] for clip in librispeech[::5][: 16 if full else 6]]
    expected, texts = whisper_oracle(checkpoint("openai/whisper-tiny"), paths, language="en")
    together = transcribe_all(server, "tiny", paths, language="en")
    assert tokens_of(together) == expected
    assert [transcript.text for transcript in together] == texts and len(set(texts)) == len(paths)
    assert [transcribe_all(server, "tiny", [path], language="en")[0].text for path in paths] == texts


def test_an_english_only_model_gives_transformers_tokens(tmp_path):
    source = checkpoint("openai/whisper-tiny.en")
    built(source, tmp_path, device="cpu", executor="torch")
    with serving(tmp_path) as server:
        assert tokens_of(transcribe_all(server, "model", [CLIP])) == whisper_oracle(source, [CLIP])[0]
        with pytest.raises(Exception, match="only English"):
            transcribe_all(server, "model", [CLIP], language="fr")


@pytest.mark.gpu
def test_tiny_on_tensorrt_has_the_word_error_rate_of_transformers(tmp_path, librispeech):
    source, paths = checkpoint("openai/whisper-tiny"), [clip["path"] for clip in librispeech]
    built(source, tmp_path, executor="tensorrt", max_batch_size=16, max_step_tokens=64)
    with serving(tmp_path) as server:
        ours = [result.text for result in transcribe_all(server, "model", paths, language="en")]
    _, theirs = whisper_oracle(source, paths, "cuda", torch.float16, language="en")
    rates = [word_error_rate([clip["text"] for clip in librispeech], texts) for texts in (ours, theirs)]
    print(f"WER {rates[0]:.2f}%, and {rates[1]:.2f}% for transformers")
    assert abs(rates[0] - rates[1]) < 0.5


@pytest.mark.gpu
def test_long_audio_word_times_and_beams_on_the_gpu_are_the_cpus(tmp_path, server, recordings):
    story = next(clip["path"] for clip in recordings if clip["audio"].startswith("long/"))
    built(checkpoint("openai/whisper-tiny"), tmp_path, "tiny", max_batch_size=16, max_step_tokens=64)
    with serving(tmp_path) as gpu:
        results = [transcribe_all(each, "tiny", [story], timestamps="word", beam_width=3)[0] for each in (gpu, server)]
    ours, theirs = ([word for segment in result.segments for word in segment.words] for result in results)
    agreeing = [any(word.text == other.text and abs(word.end - other.end) < 0.05 for other in theirs) for word in ours]
    assert len(ours) > 150 and sum(agreeing) > 0.9 * len(theirs)
