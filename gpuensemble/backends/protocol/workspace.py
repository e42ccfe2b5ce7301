"""What the grower asks of a backend."""

from typing import Protocol


class Workspace(Protocol):
    """The state of growing trees. The *frontier* is the newest level of nodes."""

    def find_splits(self) -> None:
        """Sum each frontier node's histograms, and find its best candidate.

        A candidate is a column and the range of bins from `low` (0 or 1) to `high` that goes left.
        Ties go to the first column, then the lowest `low`, then the lowest `high`.
        """

    def split(self) -> bool:
        """Split the nodes that are worth it, in order; their children become the frontier.

        False means that the frontier is empty. A backend that would have to wait to know that may
        answer True and do nothing on the later levels.
        """

    def partition(self) -> None:
        """Hand the rows of the nodes just split to their children. It precedes the next search."""
