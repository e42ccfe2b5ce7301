"""The memory budget of a fit.

Each stage of a fit states its `MemoryNeeds`. `MemoryBudget.reserve` sets those aside, and the
backend spends the rest on bins and histograms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The size of the blocks in which rows are read, and the most that one takes of a limit.
BLOCK_BYTES = 64 << 20
BLOCK_SHARE = 1 / 32
# A stream holds a sample of its rows, and the block on its way from the source.
N_BLOCKS = 2
# What a pass may collect without a limit. With less, there are more passes.
WORKING_BYTES = 1 << 30
# A huge page. A temporary file is reserved in writes of this size, so that the system may cache it
# in pieces that take one fault to map. Touching a byte then brings its whole piece into memory.
PIECE_BYTES = 2 << 20


class MemoryNeeds(NamedTuple):
    """The bytes that a stage of a fit takes, as measured by tracing fits."""

    held: int = 0  # until the fit ends
    early: int = 0  # for a moment, before any stage holds anything
    extra: int = 0  # for a moment, on top of all that is held, but not of the bins


class MemoryBudget(NamedTuple):
    """The memory that a fit may take on its device, and where the rest of its bins goes."""

    limit: int | None = None  # in bytes
    folder: str | None = None  # for temporary files; None for the system's
    spent: int = 0  # the bytes of the user's memory_limit that are not part of `limit`
    enough: int = 0  # a memory_limit that the fit will accept, whatever its bins turn out to be

    @property
    def block_bytes(self) -> int:
        return min(BLOCK_BYTES, int(self.limit * BLOCK_SHARE)) if self.limit else BLOCK_BYTES

    def working_bytes(self, share: float) -> int:
        """Return what a pass over the rows may collect, given its share of a limit."""
        return int(self.limit * share) + 1 if self.limit else WORKING_BYTES

    def require(self, n_bytes: int) -> None:
        """Refuse a limit below `n_bytes`."""
        if self.limit is not None and self.limit < n_bytes:
            enough = max(self.spent + n_bytes, self.enough)
            raise ValueError(
                f"memory_limit allows {self.spent + self.limit:,} bytes, but this fit needs "
                "more, for its buffers and the state of each row. Raise the limit to at least "
                f"{enough:,} ({-(-enough // 10**6):,} MB), or use fewer rows."
            )

    def with_limit(self, limit: int) -> "MemoryBudget":
        return self._replace(limit=limit, spent=self.spent + (self.limit or 0) - limit)

    def reserve(
        self,
        stages: Sequence[MemoryNeeds],
        least: int,
        most: int = 0,
        n_folds: int = 1,
        shared: int = 0,
    ) -> "MemoryBudget":
        """Set aside what the stages need, and return the budget for each fold's bins.

        The backend needs at `least` that many bytes for them, and at `most` that many however fine
        they turn out. A refusal names a limit for the latter. The folds take turns, so they use
        the same `shared` bytes of buffers.
        """
        held = sum(stage.held for stage in stages)
        peak = max(max(stage.early, stage.extra and held + stage.extra) for stage in stages)
        held, least = (n_folds * (n_bytes - shared) + shared for n_bytes in (held, least))
        lowest, enough = (
            math.ceil(max(held + bins, peak) / (1 - N_BLOCKS * BLOCK_SHARE))
            for bins in (least, most)
        )
        budget = self._replace(enough=enough)
        budget.require(lowest)
        left = (self.limit or 0) - held - N_BLOCKS * self.block_bytes
        return budget.with_limit((left - shared) // n_folds + shared)
