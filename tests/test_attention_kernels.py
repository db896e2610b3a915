from dataclasses import replace

import pytest
import torch

from benchmarks.parity import relative_error
from tests.steps import ENTRIES, fresh_states, make_batch
from tests.support import TOLERANCE, assert_close
from tidehorn.mixers.attention import CrossAttention, KeepSource, SelfAttention, WindowAttention

SPANS = {
    "alone": [(700, 1)],
    "decode": [(0, 1), (15, 1), (16, 1), (300, 1)],
    "mixed": [(0, 2), (41, 1), (0, 130), (150, 64), (3, 1)],
}
SHAPES = {  # heads, kv heads, head dim, rotary pairs, interleaved, window, sinks
    "whisper": (2, 2, 64, 0, False, 0),
    "chatglm": (16, 1, 128, 32, True, 0),
    "windowed": (6, 2, 40, 20, False, 70),
    "sinks": (2, 1, 32, 16, False, 37, 4),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spans", SPANS)
def test_self_attention(kernel_device, kernel_dtype, monkeypatch, shape, spans):
    page = 64 if spans == "decode" else 16  # with keys that lie in one page, and with no splits
    if spans == "decode":
        monkeypatch.setattr("tidehorn.mixers.attention_kernel.MAX_SPLITS", 1)
    heads, kv_heads, dim, pairs, interleaved, *reach = SHAPES[shape]
    batch, tokens, pages = make_batch(kernel_device, SPANS[spans], page, padding=3)
    exact, _, _ = make_batch(kernel_device, SPANS[spans], page)
    mixer = SelfAttention("layer", heads, kv_heads, interleaved, *reach)
    with torch.device(kernel_device):
        qkv = torch.randn(tokens + 3, (heads + 2 * kv_heads) * dim).to(kernel_dtype)
        cache = torch.randn(pages, 2, kv_heads, page, dim).to(kernel_dtype)
        angles = torch.randn(701, pairs)
    qkv[tokens:] = cache[0] = torch.nan  # padding must not leak
    rotary = torch.stack([angles.cos(), angles.sin()], 1) if pairs else None
    expected_cache = cache.to(torch.float32, copy=True)
    expected = mixer.plain(exact, expected_cache, qkv[:tokens].float(), rotary)
    for _ in range(2):  # a launch leaves its counters ready for the next
        assert_close(mixer.tuned(batch, cache, qkv, rotary)[:tokens], expected, kernel_dtype)
    assert_close(cache[1:], expected_cache[1:], kernel_dtype)


@pytest.mark.parametrize("spans", SPANS)
def test_cross_attention(kernel_device, kernel_dtype, spans):
    frames = 1500 if kernel_device == "cuda" else 150
    batch, tokens, _ = make_batch(kernel_device, SPANS[spans], padding=3)
    with torch.device(kernel_device):
        kv = torch.randn(ENTRIES, frames, 2 * 2 * 64).to(kernel_dtype)
        queries = torch.randn(tokens + 3, 2 * 64).to(kernel_dtype)
        cache, expected_cache = torch.full((2, ENTRIES, 2, 2, frames, 64), torch.nan, dtype=kernel_dtype)
        sources = torch.randperm(ENTRIES).int()
    KeepSource("layer", 2).tuned(None, cache, kv, sources)
    KeepSource("layer", 2).plain(None, expected_cache, kv, sources)
    assert torch.equal(cache, expected_cache)
    mixer = CrossAttention("layer", 2, frames)
    expected = mixer.plain(batch, cache.float(), queries.float())
    assert_close(mixer.tuned(batch, cache, queries)[:tokens], expected[:tokens], kernel_dtype)


@pytest.mark.parametrize("kind, loss, reach", [("int8", 0.015, ()), ("int8", 0.015, (37, 4)), ("fp8", 0.06, ())])
def test_8_bit_caches(kernel_device, kernel_dtype, kind, loss, reach):
    if kernel_dtype == torch.float32:
        pytest.skip("on a GPU the formats go with 16 bits")
    batch, tokens, pages = make_batch(kernel_device, [(0, 70), (0, 1), (0, 3)])
    later, _, _ = make_batch(kernel_device, [(69, 1), (0, 1), (2, 1)])
    with torch.device(kernel_device):
        qkv, kv = (torch.randn(shape).to(kernel_dtype) for shape in [(tokens, 8 * 64), (ENTRIES, 100, 4 * 64)])
        angles, sources = torch.randn(70, 32), torch.randperm(ENTRIES).int()
    qkv[:, 6 * 64 :] *= 0.01
    rotary = torch.stack([angles.cos(), angles.sin()], 1)
    own, keep, cross = SelfAttention("a", 4, 2, False, *reach), KeepSource("b", 2), CrossAttention("b", 2, 100)

    def outputs(form, cache):
        paged, encoded = (
            fresh_states(replace(mixer, cache=cache), count, kernel_device, *inputs)
            for mixer, count, *inputs in ((own, pages, qkv, rotary), (keep, ENTRIES, kv, sources))
        )
        getattr(keep, form)(None, encoded[0], kv, sources, **encoded[1])
        for step in batch, later:
            given = qkv[: len(step.cells)]
            yield getattr(own, form)(step, paged[0], given, rotary, **paged[1])
            yield getattr(cross, form)(step, encoded[0], given[:, :128].contiguous(), **encoded[1])

    for tuned, plain, exact in zip(outputs("tuned", kind), outputs("plain", kind), outputs("plain", "")):
        assert relative_error(tuned, plain) < loss / 3 + TOLERANCE[kernel_dtype]
        assert relative_error(plain, exact) < loss + TOLERANCE[kernel_dtype]


@pytest.mark.parametrize("spread", [1, 4])
def test_window_attention(kernel_device, kernel_dtype, spread):
    if (kernel_device, kernel_dtype) == ("cpu", torch.float32):
        pytest.skip("this form is cuDNN's")
    qkv = (torch.randn(2, 1500 if kernel_device == "cuda" else 150, 3 * 128) * spread).to(kernel_dtype)
    mixer = WindowAttention(2)
    assert_close(mixer.tuned(qkv.to(kernel_device)), mixer.plain(qkv.float()), kernel_dtype)
