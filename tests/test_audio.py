"""Decoding, and cutting into windows. No server is needed for these."""

import socket
import struct

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.speech import wav_file
from tests.media import encode
from tests.support import CLIP, read_wave
from tidehorn.errors import RequestError
from tidehorn.speech import audio, codecs, parts, voice, windows
from tidehorn.speech.alignment import warp

WAVE = read_wave(CLIP)
SAMPLES = audio.from_file(CLIP.read_bytes())


@pytest.mark.parametrize("length", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_header_with_no_length(length):
    content = bytearray(wav_file(SAMPLES))
    content[4:8] = content[40:44] = struct.pack("<I", length)
    assert np.array_equal(audio.from_file(bytes(content)), SAMPLES)


def test_tags_that_are_not_utf8():
    content = encode(WAVE, "wav", "pcm_s16le").replace("é".encode(), b"\xe9\xff")
    assert np.array_equal(audio.from_file(content), SAMPLES)


def test_floats_on_an_integer_scale_are_not_clipped_and_nan_is_refused():
    loud = audio.from_file(encode(WAVE * 32768, "wav", "pcm_f32le"))
    assert np.corrcoef(loud, WAVE)[0, 1] > 0.9999
    with pytest.raises(RequestError, match="not finite"):
        audio.from_file(encode(np.append(WAVE, np.nan), "wav", "pcm_f32le"))


def test_joined_files_with_other_rates_and_channels_keep_their_length():
    joined = encode(WAVE, "mp3", "libmp3lame", 44100, write_xing="0") + encode(
        WAVE, "mp3", "libmp3lame", 32000, "stereo", (1, 0.5), write_xing="0"
    )
    assert len(audio.from_file(joined)) == pytest.approx(2 * len(WAVE), rel=0.05)


def test_a_damaged_stretch_keeps_the_time_of_what_follows():
    content = bytearray(encode(np.tile(WAVE, 8), "mp4", "aac"))
    content[len(content) // 2 : len(content) // 2 + 600] = b"\xff" * 600
    assert len(audio.from_file(bytes(content))) == pytest.approx(8 * len(WAVE), abs=1100)


def test_a_tiny_file_that_lasts_days_is_refused_before_it_is_decoded(monkeypatch):
    content = bytearray(wav_file(np.zeros(300_000, np.int16)))
    content[24:32] = struct.pack("<II", 1, 2)  # one sample a second
    monkeypatch.delattr(codecs, "_resampled")
    with pytest.raises(RequestError, match="limit of 10 hours"):
        audio.from_file(bytes(content))


@pytest.fixture
def split(monkeypatch):
    """Decodes a file in three parts, however short it is."""

    def decode(content):
        with monkeypatch.context() as patch:
            patch.setattr(parts, "FEWEST_PACKETS", 1)
            patch.setattr(parts, "MOST_PARTS", 3)
            patch.delattr(codecs, "_resampled")  # which only the other processes may need
            return audio.from_file(content)

    return decode


@pytest.mark.parametrize("kind", [("mp3", "libmp3lame", 44100), ("mp4", "aac", 48000), ("webm", "libopus", 48000)])
def test_parts_join_with_no_gap_or_click(split, kind, tmp_path):
    """A part's samples may fall between the whole file's, so the spectra are compared, every 10 ms."""
    (path := tmp_path / "long").write_bytes(encode(np.tile(WAVE, 6), *kind))
    ours, whole = split(path.read_bytes()) / 32768, read_wave(path)
    assert len(ours) == pytest.approx(len(whole), abs=2)
    frames = (sliding_window_view(wave[: len(whole) - 2], 320)[::160] for wave in (ours, whole))
    ours, whole = (abs(np.fft.rfft(each * np.hanning(320))) for each in frames)
    assert abs(ours - whole).max() < 0.03 * whole.max()


def test_parts_share_the_limit_on_damage_and_the_scale_of_floats(split):
    content = bytearray(encode(np.tile(WAVE, 8), "mp4", "aac"))
    middle = len(content) // 2
    content[middle : middle + len(content) // 20] = b"\xff" * (len(content) // 20)  # over a tenth of its part
    assert len(split(bytes(content))) == len(audio.from_file(bytes(content)))
    content[middle : middle + len(content) // 5] = b"\xff" * (len(content) // 5)
    with pytest.raises(RequestError, match="packets cannot be decoded"):
        split(bytes(content))
    rising = encode(np.tile(WAVE, 3) * np.repeat([1, 9, 99], len(WAVE)), "wav", "pcm_f32le")
    assert np.array_equal(split(rising), audio.from_file(rising))


def test_parts_read_a_file_that_was_cut_short(split):
    """Its header points to an index beyond its end."""
    content = encode(np.tile(WAVE, 3), "avi", "libmp3lame")
    half = content[: len(content) // 2]
    assert np.array_equal(split(half), audio.from_file(half))


def test_a_part_may_last_only_its_share_of_the_limit(monkeypatch):
    """Packets can claim less time than they hold."""
    content = bytearray(wav_file(np.zeros(20_000, np.int16)))
    content[24:32] = struct.pack("<II", 1, 2)
    monkeypatch.setattr(parts, "MOST_PARTS", 2)
    with pytest.raises(RequestError, match="limit of 10 hours"):
        parts.decode(bytes(content), np.linspace(0, 1, 2 * parts.FEWEST_PACKETS))


def test_a_playlist_opens_no_file_and_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp3").write_bytes(encode(WAVE, "mp3", "libmp3lame"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in "own.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/own.mp3":
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:4,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in hls, f"ffconcat version 1.0\nfile '{target}'\n":
                with pytest.raises(RequestError, match="not an audio"):
                    audio.from_file(playlist.encode())
        with pytest.raises(BlockingIOError):
            listener.accept()


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 1500), st.sampled_from([0, 0.2, 0.6, 1])), min_size=2, max_size=12), st.booleans()
)
def test_windows_hold_every_frame_of_speech_once(runs, skip_silence):
    probabilities = np.concatenate([np.full(length, level, np.float32) for length, level in runs] + [[0] * 20])
    held = np.zeros(len(probabilities))
    for start, end in windows.choose_windows(probabilities, skip_silence):
        assert 0 < end - start <= windows.WINDOW and end <= len(held)
        held[start:end] += 1
    assert held.max() <= 1 and held[(probabilities >= windows.SPEECH) | (not skip_silence)].all()


def test_a_cut_falls_in_a_pause():
    probabilities = np.ones(1500, np.float32)
    probabilities[700:720] = 0
    (_, end), (start, _) = windows.choose_windows(probabilities, True)
    assert 700 < end <= start < 720


def test_the_warp_is_openais():
    from whisper.timing import dtw_cpu

    for shape in (1, 1), (9, 4), (20, 150):
        cost = np.random.default_rng(0).normal(size=shape)
        rows, frames = dtw_cpu.py_func(cost)
        assert warp(cost) == frames[np.diff(rows, prepend=-1) > 0].tolist()


def test_the_detector_agrees_with_sileros_own_graph():
    detector = voice.VoiceDetector()
    ours = detector.hear(SAMPLES)
    detector.session = onnxruntime.InferenceSession(voice.MODEL)
    assert ours == pytest.approx(detector.hear(SAMPLES), abs=1e-4) and ours.max() > 0.9
