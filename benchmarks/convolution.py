"""Times Mamba's convolution over prompts, beside a copy of as many bytes. Run `python -m benchmarks.convolution`."""

from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from tidehorn.decoding.layout import Layout
from tidehorn.decoding.scheduler import Row, Step
from tidehorn.decoding.sequence import Sampling, Sequence
from tidehorn.device import Device
from tidehorn.mixers.convolution import CausalConv

CHANNELS, TAPS = 5120, 4  # Mamba 2.8B's


def share_of_copying(prompts: int, length: int) -> float:
    rows = [Row(Sequence([0], Sampling(1), seat=seat + 1, pages=[0]), 0, length) for seat in range(prompts)]
    step = Step(chunks=rows, tokens=prompts * length)
    layout = Layout(Device("cuda"), step.tokens, prompts, prompts, length)
    layout.write(layout.describe(step))
    shapes = (prompts + 1, TAPS - 1, CHANNELS), (step.tokens, 2 * CHANNELS), (TAPS, CHANNELS), (CHANNELS,)
    tensors = [torch.randn(shape, dtype=torch.half, device="cuda") for shape in shapes]
    convolve = partial(CausalConv("layer").tuned, layout.batch(step.tokens, chunked=True), *tensors)
    source, target = convolve(), convolve()
    return do_bench_cudagraph(lambda: target.copy_(source)) / do_bench_cudagraph(convolve)


if __name__ == "__main__":
    for prompts, length in (16, 128), (4, 2048), (1, 32768):
        print(f"{prompts} prompts of {length} tokens: {share_of_copying(prompts, length):.0%} of a copy's speed")
