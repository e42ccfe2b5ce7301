"""Allreduce of integer vectors among peers, none of which sends more than twice its vector.

The peers form a ring, and the vector is cut into a block for each. Seen from any peer, the
blocks that it still holds are its own and the next ones. At each step it passes the further half
on to the peer where that half begins, and adds what it gets from as far behind. After log2(size)
steps each has the sum of its own block, and the same steps backwards spread the sums.
"""

from typing import Protocol

import numpy as np

# An entry beyond 32 bits takes this many more words: its place and its excess, as int64.
EXCESS_WORDS = 4


class Links(Protocol):
    """Messages between two peers arrive in order. Neither side changes one."""

    def send(self, rank: int, message: np.ndarray) -> None:
        """Return without waiting for the peer."""

    def receive(self, rank: int) -> np.ndarray: ...


class RingCommunicator:
    """A `Communicator` that talks over `links`."""

    def __init__(self, rank: int, size: int, links: Links) -> None:
        self.rank, self.size, self._links = rank, size, links
        # For each step: how many blocks are kept, and how many were held before.
        self._steps: list[tuple[int, int]] = []
        while size > 1:
            self._steps.append((-(-size // 2), size))
            size = self._steps[-1][0]
        # Fresh memory for each message would cost more than filling it. Sums take turns with two
        # buffers: once a sum is complete, every peer has done with the messages of the one before.
        self._buffers = [np.empty(0, dtype=np.int32)] * 2

    @property
    def partners(self) -> set[int]:
        """The ranks that this peer sends to."""
        return {(self.rank + way * kept) % self.size for kept, _ in self._steps for way in (1, -1)}

    def allreduce(self, vector: np.ndarray) -> None:
        self._buffers.reverse()
        if len(self._buffers[0]) < (n_words := 2 * (len(vector) + self.size)):
            self._buffers[0] = np.empty(n_words, dtype=np.int32)
        self._free = self._buffers[0]
        if self.size == 2:  # one swap carries as much as two of half the length
            self._pass_on(vector, 1, vector)
        elif self.size > 2:
            self._add_by_blocks(vector)

    def _add_by_blocks(self, vector: np.ndarray) -> None:
        bounds = np.arange(self.rank, self.rank + self.size + 1) * len(vector) // self.size
        turned, starts = np.roll(vector, -bounds[0]), bounds - bounds[0]
        for kept, held in self._steps:
            self._pass_on(turned[starts[kept] : starts[held]], kept, turned[: starts[held - kept]])
        turned[starts[1] :] = 0
        for kept, held in reversed(self._steps):
            self._pass_on(turned[: starts[held - kept]], -kept, turned[starts[kept] : starts[held]])
        vector[:] = np.roll(turned, bounds[0])

    def _pass_on(self, part: np.ndarray, ahead: int, total: np.ndarray) -> None:
        """Send a part to the peer that far ahead, and add the part of the one as far behind."""
        low, self._free = self._free[: len(part)], self._free[len(part) :]
        self._links.send((self.rank + ahead) % self.size, pack(part, low))
        add_packed(total, self._links.receive((self.rank - ahead) % self.size))


def pack(vector: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Return the int32 `low` halves and what the few large entries lack, or else a plain copy."""
    low[:] = vector
    if vector.min(initial=0) >= -(2**31) and vector.max(initial=0) < 2**31:
        return low
    places = np.flatnonzero(low != vector)
    if EXCESS_WORDS * len(places) >= len(vector):
        return vector.copy()
    excess = np.concatenate([places, vector[places] - low[places]])
    return np.concatenate([low, excess.view(np.int32)])


def add_packed(total: np.ndarray, message: np.ndarray) -> None:
    total += message[: len(total)]
    if len(message) > len(total):
        places, excess = message[len(total) :].copy().view(np.int64).reshape(2, -1)
        total[places] += excess
