"""Hands out the entries of a state tensor. KV pages, seats and encoder outputs are each a pool."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Pool:
    """Entries 1 to `size`, each with a count of its holders. Entry 0 is for padding and gaps, and has none.

    An entry may have a key that names its content. It can then be found after its last holder has gone, until its
    place is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: Counter[int] = Counter()
        self._unused = OrderedDict.fromkeys(range(1, size + 1))  # taken from the front
        self._entries: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._unused)

    def allocate(self, count: int) -> list[int]:
        entries = [self._unused.popitem(last=False)[0] for _ in range(count)]
        for entry in entries:
            self._holders[entry] = 1
            if entry in self._keys:
                del self._entries[self._keys.pop(entry)]
        return entries

    def fork(self, entries: list[int]) -> list[int]:
        """The same entries, with one more holder."""
        for entry in filter(None, entries):
            self._unused.pop(entry, None)
            self._holders[entry] += 1
        return entries.copy()

    def free(self, entries: Iterable[int]) -> None:
        for entry in filter(None, entries):
            self._holders[entry] -= 1
            if not self._holders[entry]:
                self._unused[entry] = None
                self._unused.move_to_end(entry, last=entry in self._keys)

    def holders(self, entry: int) -> int:
        return self._holders[entry]

    def name(self, entry: int, key: bytes) -> None:
        if entry and key not in self._entries and entry not in self._keys:
            self._entries[key], self._keys[entry] = entry, key

    def find(self, key: bytes) -> int | None:
        return self._entries.get(key)
