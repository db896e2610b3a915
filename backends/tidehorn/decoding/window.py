"""How far back a model looks, and so which pages a sequence can give up as it goes."""

from typing import NamedTuple

from tidehorn.decoding.sequence import MAX_DRAFT


class Reach(NamedTuple):
    window: int = 0  # the widest layer's; 0 if some layer sees everything
    sinks: int = 0

    def most_pages(self, tokens: int, page_size: int, max_step_tokens: int) -> int:
        """Pages are given up only when one is taken, and the sinks and the window each end in part of one."""
        needed, seen = -(-tokens // page_size), self.sinks + self.window + max_step_tokens + MAX_DRAFT
        return min(needed, seen // page_size + 4) if self.window else needed

    def leave_behind(self, pages: list[int], position: int, page_size: int) -> list[int]:
        """Takes out the pages that no token from `position` on can see, and leaves zeros in their places."""
        left, index = [], (position + 1 - self.window) // page_size - 1
        while self.window and index * page_size >= self.sinks and pages[index]:
            left.append(pages[index])
            pages[index], index = 0, index - 1
        return left
