"""The convolution and the scans against their plain forms. transformers checks the plain forms."""

from dataclasses import replace

import pytest
import torch

from tests.steps import ENTRIES, fresh_states, make_batch
from tests.support import TOLERANCE, assert_close
from tidehorn.mixers.convolution import CausalConv
from tidehorn.mixers.scan import ChunkedScan, SelectiveScan

SPANS = {  # position, length
    "prefill": [(0, 130)],
    "decode": [(0, 1), (1, 1), (300, 1)],
    "ragged": [(0, 2), (41, 1), (7, 67), (150, 64), (1, 2), (0, 3)],
}


def compare(mixer, device, dtype, spans, state_shape, state_dtype, make_inputs):
    batch, tokens, _ = make_batch(device, spans, padding=3)
    with torch.device(device):
        inputs, states = make_inputs(tokens + 3), torch.randn(ENTRIES, *state_shape).to(state_dtype)
    for span in batch.spans:
        if not span.position:
            states[span.seat] = torch.nan  # whatever the last request left
    expected_states = states.to(torch.float32, copy=True)
    expected = mixer.plain(batch, expected_states, *(each if each is None else each.float() for each in inputs))
    assert_close(mixer.tuned(batch, states, *inputs)[:tokens], expected[:tokens], dtype)
    assert_close(states, expected_states, dtype)


@pytest.mark.parametrize("spans", SPANS)
@pytest.mark.parametrize("silu, offset, extra, taps", [(True, 0, 0, 4), (False, 24, 9, 4), (True, 3, 0, 2)])
def test_convolution(kernel_device, kernel_dtype, spans, silu, offset, extra, taps):
    def inputs(tokens):
        x, weights, bias = (
            torch.randn(shape).to(kernel_dtype) for shape in [(tokens, offset + 80 + extra), (taps, 80), 80]
        )
        return x, weights, bias if silu else None

    compare(
        CausalConv("c", offset, silu), kernel_device, kernel_dtype, SPANS[spans], (taps - 1, 80), kernel_dtype, inputs
    )


@pytest.mark.gpu
def test_convolution_where_32_bit_offsets_overflow():
    tokens, before, width = 131072, 10240, 5376
    batch, _, _ = make_batch("cuda", [(0, tokens)], page_size=tokens)
    with torch.device("cuda"):
        x, taps, bias = (
            torch.randn(shape, dtype=torch.half) for shape in [(tokens, before + width + 2048), (4, width), width]
        )
        states, expected_states = torch.zeros(2, ENTRIES, 3, width, dtype=torch.half)
    assert x.numel() > 2**31
    mixer = CausalConv("c", before)
    result, expected = mixer.tuned(batch, states, x, taps, bias), mixer.plain(batch, expected_states, x, taps, bias)
    assert (result - expected).abs_().max() < 0.04 and torch.equal(states, expected_states)


@pytest.mark.parametrize("spans", SPANS)
def test_selective_scan(kernel_device, kernel_dtype, spans):
    channels, size, shrink = (200, 16, 1) if kernel_device == "cuda" else (70, 3, 8)  # the interpreter is slow

    def inputs(tokens):
        x, dt, selection, projected = (
            torch.randn(tokens, width).to(kernel_dtype) for width in (channels, channels, 5 + 2 * size, 2 * channels)
        )
        return (
            x,
            -torch.rand(size, channels) * 4,
            torch.randn(channels),
            torch.randn(channels) - 3,
            dt,
            selection,
            projected,
        )

    own = [(position, length // shrink + length % shrink) for position, length in SPANS[spans]]
    compare(SelectiveScan("s"), kernel_device, kernel_dtype, own, (size, channels), torch.float32, inputs)


@pytest.mark.parametrize(
    "heads, dim, size, groups, limits, deferred, state_dtype",
    [
        (2, 64, 128, 1, (0, 1e30), 4, "float16"),
        (4, 24, 12, 2, (0.02, 0.1), 4, "float32"),
        (1, 16, 16, 1, (0, 9), 1, "float32"),
    ],
)
def test_chunked_scan(
    kernel_device, kernel_dtype, monkeypatch, heads, dim, size, groups, limits, deferred, state_dtype
):
    """Singles wait and are folded in, by each other and by chunks, and start from the gaps that chunks leave."""
    monkeypatch.setattr("tidehorn.mixers.chunked_scan_kernels.CROWD", 3)  # two tokens and the padding
    mixer = ChunkedScan("s", dim, size, groups, *limits, deferred, state_dtype=state_dtype)
    oracle = replace(mixer, state_dtype="float32")
    width, positions, states = heads * dim + 2 * groups * size, [0, 0], {}
    a, d, dt_bias = (
        each.to(kernel_device) for each in (-torch.rand(heads), torch.randn(heads), torch.randn(heads) - 2)
    )
    for lengths in zip([1, 1, 1, 1, 1, 1, 67, 1, 1], [130, 1, 1, 1, 3, 1, 2, 1, 2]):
        batch, tokens, _ = make_batch(kernel_device, list(zip(positions, lengths)), page_size=999, padding=1)
        convolved, projected = (
            torch.randn(tokens + 1, n, device=kernel_device).to(kernel_dtype)
            for n in (width, heads * dim + width + heads)
        )
        results = []
        for form in mixer.tuned, oracle.plain:
            state, extras = states.setdefault(form, fresh_states(form.__self__, ENTRIES, kernel_device, convolved, a))
            results.append(form(batch, state, convolved, a, d, dt_bias, projected, **extras)[:tokens])
        assert_close(*results, max(kernel_dtype, getattr(torch, state_dtype), key=TOLERANCE.get))
        positions = [position + length for position, length in zip(positions, lengths)]
