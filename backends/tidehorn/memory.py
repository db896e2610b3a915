"""Shares a model's memory budget among its pools."""

from collections import Counter
from typing import NamedTuple

from tidehorn.errors import TidehornError
from tidehorn.manifest import Limits
from tidehorn.program import Program

TYPICAL_TOKENS = 512  # a seat is worth having only if there are pages for about this many tokens in it
GIB = 1 << 30


class Capacity(NamedTuple):
    """Usable entries in each pool. Each pool has one more, entry 0, which takes the writes of padding."""

    seats: int
    pages: int
    sources: int


def plan_capacity(programs: list[Program], limits: Limits, weight_bytes: int, free_bytes: int) -> Capacity:
    """For a model and its draft model alike. `free_bytes` is what is left once the weights are loaded."""
    size: Counter[str] = Counter()
    for state in (state for program in programs for state in program.states.values()):
        size[state.pool] += state.entry.empty(device="meta").nbytes
    budget = limits.memory_budget or weight_bytes + free_bytes // 2
    if budget > weight_bytes + free_bytes:
        raise TidehornError(
            f"The memory budget is {budget / GIB:.2f} GiB, but only {(weight_bytes + free_bytes) / GIB:.2f} GiB is "
            "free. Lower memory_budget, or serve fewer models."
        )
    room = budget - weight_bytes - size.total()
    most_pages = max(
        program.reach.most_pages(limits.max_sequence_length, limits.page_size, limits.max_step_tokens)
        for program in programs
    )
    fixed = size["seats"] + size["sources"]
    typical = fixed + size["pages"] * min(most_pages, -(-TYPICAL_TOKENS // limits.page_size))
    if room < typical:
        raise TidehornError(
            f"The model needs {(budget - room + typical) / GIB:.2f} GiB for its weights and one request, but its "
            f"memory budget is {budget / GIB:.2f} GiB. Raise memory_budget, or free some memory."
        )
    seats = min(limits.max_batch_size, room // typical)
    pages = min(seats * most_pages, (room - seats * fixed) // size["pages"]) if size["pages"] else seats * most_pages
    return Capacity(seats=seats, pages=pages, sources=seats)
