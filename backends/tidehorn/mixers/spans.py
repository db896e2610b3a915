"""How kernels read a `Span`."""

from typing import Any

import triton
import triton.language as tl

from tidehorn.mixers.base import Span
from tidehorn.overlap import follow

FIELDS = tl.constexpr(len(Span._fields))


@triton.jit
def read_span(spans: tl.tensor, index: tl.tensor) -> Any:
    """The fields of a span, in order. Token and pool indices are 64-bit, since the offsets made of them pass 2**31.

    No kernel writes spans, so they are asked for first. This then waits for the kernel before, as `follow` does.
    """
    row = spans + index * FIELDS
    fields = (
        tl.load(row).to(tl.int64),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3).to(tl.int64),
        tl.load(row + 4).to(tl.int64),
        tl.load(row + 5),
        tl.load(row + 6),
    )
    follow()
    return fields
