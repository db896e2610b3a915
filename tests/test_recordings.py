"""whisper-base on whole recordings, through the real server."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from statistics import median

import jiwer
import numpy as np
import pytest
import torch
import transformers

from benchmarks.speech import mp3_file
from tests.media import encode
from tests.support import CLIP, built, checkpoint, patch_engine, read_wave, word_error_rate, words
from tidehorn.speech.parts import FEWEST_PACKETS
from tidehorn_build.server import serving
from tidehorn_client import Client

BASE = "openai/whisper-base"
WAVE = read_wave(CLIP)


def openai_model(source):
    """openai-whisper's own model, with transformers' copy of the weights."""
    import whisper

    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    config = theirs.config
    stack = config.d_model, config.encoder_attention_heads, config.encoder_layers
    model = whisper.Whisper(whisper.ModelDimensions(config.num_mel_bins, 1500, *stack, config.vocab_size, 448, *stack))
    with torch.no_grad():
        for ours, other in (model.encoder, theirs.model.encoder), (model.decoder, theirs.model.decoder):
            ours.positional_embedding.copy_(other.embed_positions.weight)
            for block, layer in zip(ours.blocks, other.layers):
                pairs = [(block.mlp[0], layer.fc1), (block.mlp[2], layer.fc2), (block.mlp_ln, layer.final_layer_norm)]
                for own, name in ("attn", "self_attn"), ("cross_attn", "encoder_attn"):
                    if attention := getattr(block, own):
                        given = getattr(layer, name)
                        pairs += zip(attention.children(), (given.q_proj, given.k_proj, given.v_proj, given.out_proj))
                        pairs.append((getattr(block, f"{own}_ln"), getattr(layer, f"{name}_layer_norm")))
                for target, given in pairs:
                    target.load_state_dict(given.state_dict())
        encoder, decoder = theirs.model.encoder, theirs.model.decoder
        ends = [
            model.encoder.conv1,
            model.encoder.conv2,
            model.encoder.ln_post,
            model.decoder.token_embedding,
            model.decoder.ln,
        ]
        for target, given in zip(
            ends, [encoder.conv1, encoder.conv2, encoder.layer_norm, decoder.embed_tokens, decoder.layer_norm]
        ):
            target.load_state_dict(given.state_dict())
    heads = torch.zeros(config.decoder_layers, config.decoder_attention_heads, dtype=torch.bool)
    heads[tuple(zip(*theirs.generation_config.alignment_heads))] = True
    model.alignment_heads = heads.to_sparse()
    return model


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """`short` streams, and has room for so few tokens that a window of speech runs out of them."""
    repository = tmp_path_factory.mktemp("recordings")
    built(checkpoint(BASE), repository, "base", max_batch_size=16)
    patch_engine(repository / "base_preprocess/1", "from tidehorn.speech import parts; parts.MOST_PARTS = 2")
    built(
        checkpoint("openai/whisper-tiny"),
        repository,
        "short",
        executor="torch",
        streaming=True,
        max_sequence_length=48,
        max_batch_size=4,
    )
    with serving(repository) as server, Client(server.grpc) as connected:
        yield connected


def together(client, audios, **options):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda audio: client.transcribe(audio, "base", **options), audios))


@pytest.fixture(scope="module")
def clips(librispeech, full):
    return librispeech if full else librispeech[:20]


@pytest.fixture(scope="module")
def one_by_one(client, clips):
    return [result.text for result in together(client, [clip["path"] for clip in clips], language="en")]


@pytest.fixture(scope="module")
def story(recordings):
    return next(clip for clip in recordings if clip["audio"].startswith("long/"))


def test_base_has_the_word_error_rate_of_transformers(one_by_one, clips):
    rate = word_error_rate([clip["text"] for clip in clips], one_by_one)
    print(f"WER {rate:.2f}%")
    assert abs(rate - {20: 10.15, 82: 8.41}[len(clips)]) < 0.3  # transformers' figures, FP32 and greedy


def test_joined_clips_are_as_accurate_as_each_alone_and_keep_time(client, clips, one_by_one, full):
    waves, (mark, seconds) = [read_wave(clip["path"]) for clip in clips], (290, 600) if full else (70, 130)
    ends = np.cumsum([len(wave) for wave in waves])
    before, count = ends.searchsorted([(mark - 1) * 16000, seconds * 16000])
    # The clip that follows a pause is placed so that its first loud sample, in its first word, falls at the mark.
    onset = np.flatnonzero(np.abs(waves[before]) > np.abs(waves[before]).max() / 5)[0]
    pause = np.zeros(mark * 16000 - onset - ends[before - 1], np.float32)
    joined = np.concatenate([*waves[:before], pause, *waves[before:count]])
    result = client.transcribe(joined, "base", language="en", timestamps="word")
    timed = [word for segment in result.segments for word in segment.words]
    placed = next(word for word in timed if word.end > ends[before - 1] / 16000 + 1)
    assert words(placed.text) == words(one_by_one[before]).split()[0]
    truth, alone = (" ".join(texts[:count]) for texts in ([clip["text"] for clip in clips], one_by_one))
    rates = [word_error_rate([truth], [text]) for text in (result.text, alone)]
    print(f"WER {rates[0]:.2f}% joined, {rates[1]:.2f}% one by one; the word is at {placed.start}")
    assert rates[0] < rates[1] + 1.5 and abs(placed.start - mark) < 0.5
    times = [time for word in timed for time in (word.start, word.end)]
    assert times == sorted(times) and "".join(word.text for word in timed).strip() == result.text


def test_word_times_are_openai_whispers(client, librispeech, full):
    oracle, distances = openai_model(checkpoint(BASE)), []
    for clip in librispeech[:: 20 if full else 60]:
        wave = read_wave(clip["path"])
        theirs = oracle.transcribe(wave, language="en", word_timestamps=True, temperature=0, fp16=False)["segments"]
        ours = client.transcribe(wave, "base", language="en", timestamps="word").segments
        assert ours[0].text == theirs[0]["text"]
        theirs, ours = (
            [w for segment in theirs for w in segment["words"]],
            [w for segment in ours for w in segment.words],
        )
        for one, other in zip(ours, theirs):
            distances += [abs(one.start - other["start"]), abs(one.end - other["end"])] * (one.text == other["word"])
    print(f"{len(distances)} times, median distance {median(distances):.3f} s, mean {np.mean(distances):.3f} s")
    assert len(distances) > (150 if full else 50) and median(distances) < 0.1


LOSSLESS = [
    *(("wav", codec) for codec in ("pcm_s24le", "pcm_s32le", "pcm_f32le")),
    *(("wav", "pcm_s16le", rate) for rate in (44100, 96000)),
    ("flac", "flac"),
    ("wav", "pcm_s16le", 16000, "stereo", (0, 1)),
    ("wav", "pcm_s16le", 16000, "stereo", (1, 0)),
    ("wav", "pcm_s16le", 48000, "5.1", (0, 0, 1, 0, 0, 0)),
]
LOSSY = [
    ("wav", "pcm_u8"),
    ("wav", "pcm_mulaw", 8000),
    ("mp3", "libmp3lame", 44100, "mono", (1,), True),
    ("ipod", "aac", 44100),
    ("ogg", "libopus", 48000),
    ("mp4", "aac", 48000, "stereo", (1, 1), True),
    ("mpegts", "mp2", 48000),
]


def test_one_clip_in_every_format(client, librispeech):
    wave = read_wave(librispeech[3]["path"])
    files = [
        wave,
        *(encode(wave, *kind) for kind in LOSSLESS + LOSSY),
        encode(wave, "webm", "libopus", 48000, live="1"),
    ]
    expected, *texts = (words(result.text) for result in together(client, files, language="en"))
    assert texts[: len(LOSSLESS)] == [expected] * len(LOSSLESS)
    assert max(jiwer.wer(expected, text) for text in texts) < 0.15


def test_a_file_long_enough_to_be_decoded_in_parts_keeps_its_words_and_times(client):
    """The speech lies across the middle."""
    silence = mp3_file(np.zeros(10 * 16000, np.int16)) * 40
    result = client.transcribe(silence + mp3_file(np.int16(WAVE * 32767)) + silence, "base", timestamps="word")
    timed = [word for segment in result.segments for word in segment.words]
    assert words(result.text) == words(client.transcribe(CLIP, "base").text)
    assert (timed[0].start + timed[-1].end) / 2 == pytest.approx(result.duration / 2, abs=0.6)
    assert result.duration * 44100 / 1152 > 2 * FEWEST_PACKETS


def test_files_from_other_tools(client, recordings):
    clips = [clip for clip in recordings if clip["audio"].startswith("formats/") and clip["seconds"] > 1]
    results = together(client, [clip["path"] for clip in clips])
    assert [result.duration for result in results] == pytest.approx([clip["seconds"] for clip in clips], abs=0.1)
    assert word_error_rate([clip["text"] for clip in clips], [result.text for result in results]) < 15


def test_languages_are_detected_and_translated(client, recordings, full):
    clips = [clip for clip in recordings if clip["audio"].startswith("fleurs/")][:: 1 if full else 4]
    results = together(client, [clip["path"] for clip in clips], max_tokens=1, temperature=0)
    right = sum(result.language == clip["language"] for result, clip in zip(results, clips))
    print(f"{right} of {len(clips)} languages")
    assert right >= 0.95 * len(clips)
    assert "island" in client.transcribe(clips[0]["path"], "base", task="translate").text


def test_a_language_without_spaces_is_timed_in_whole_characters(client, recordings):
    result = client.transcribe(next(c["path"] for c in recordings if c["language"] == "ja"), "base", timestamps="word")
    timed = [word.text for segment in result.segments for word in segment.words]
    assert result.language == "ja" and len(timed) > 8 and "".join(timed) == result.text and "\ufffd" not in result.text


def test_silence_and_noise_give_no_text_and_quiet_speech_is_kept(client):
    noise = np.random.default_rng(0).normal(0, 0.1, 640000)
    empty = together(client, [np.zeros(160000), noise[:160000], noise[:160000] / 300, noise])
    assert [(result.text, result.segments) for result in empty] == [("", [])] * 4
    quiet = WAVE * 10 ** (-30 / 20)
    for result in together(client, [quiet, np.pad(quiet, (40 * 16000, 0))], timestamps="segment"):
        assert "coming in" in words(result.text) and result.segments[0].start > result.duration - 6


def test_unlike_requests_in_one_batch_each_give_their_solo_result(client):
    requests = [{"language": "de", "beam_width": 2}, {"language": "en", "beam_width": 5, "prompt": " boats," * 150}, {}]

    def send(options):
        return [
            segment.tokens
            for segment in client.transcribe(WAVE, "base", temperature=0, max_tokens=30, **options).segments
        ]

    with ThreadPoolExecutor() as threads:
        results = list(threads.map(send, requests))
    assert results == list(map(send, requests)) and results[0] != results[1]


def test_a_window_that_scores_badly_is_tried_again(client):
    backwards = {
        "audio": np.tile(WAVE[::-1], 2),
        "model": "base",
        "language": "de",
        "skip_silence": False,
        "max_tokens": 60,
    }
    [greedy], [retried] = (client.transcribe(**backwards, temperature=given).segments for given in (0, None))
    assert greedy.temperature == 0 < retried.temperature and greedy.tokens != retried.tokens


@pytest.mark.parametrize("options", [{}, {"timestamps": "segment", "sequential": True}])
def test_windows_that_run_out_of_tokens_go_on_and_stream_in_order(client, story, options):
    parts = list(client.transcribe_stream(story["path"], "short", language="en", **options))
    times = [time for part in parts for segment in part.segments for time in (segment.start, segment.end)]
    assert len(parts) > 2 and times == sorted(times)
    assert word_error_rate([story["text"]], ["".join(part.text for part in parts)]) < 20


def test_a_long_recording_does_not_starve_a_short_one(client):
    parts, first = (
        client.transcribe_stream(np.tile(WAVE, 1000), "short", max_tokens=2, temperature=0),
        threading.Event(),
    )
    seen = [next(parts)]

    def read():
        while not first.is_set():
            seen.append(next(parts))

    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read)
        assert client.transcribe(WAVE, "short").text
        first.set()
        reading.result()
    assert len(seen) < 40  # of more than a hundred


def test_openais_own_files_and_checkpoints_without_a_generation_config(tmp_path):
    source = checkpoint("openai/whisper-tiny")
    model = openai_model(source)
    torch.save({"dims": asdict(model.dims), "model_state_dict": model.state_dict()}, tmp_path / "tiny.pt")
    shutil.copytree(source, tmp_path / "tuned", ignore=shutil.ignore_patterns("generation_config.json"))
    config = {
        key: value for key, value in json.loads((source / "config.json").read_bytes()).items() if "suppress" not in key
    }
    (tmp_path / "tuned/config.json").write_text(json.dumps(config), encoding="utf-8")
    for name in "tiny.pt", "tuned":
        built(tmp_path / name, tmp_path / "built", name, executor="torch")
    expected = model.transcribe(WAVE, temperature=0, fp16=False)["text"].strip()
    with serving(tmp_path / "built") as server, Client(server.grpc) as client:
        for name in "tiny.pt", "tuned":
            result = client.transcribe(WAVE, name, timestamps="word")
            assert result.text == expected and result.segments[-1].words[-1].end > 2
