"""Each frontier node's weighted medians, by the portable backend's sorts on the device."""

from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.forest.state import count_of, row_of
from gpuensemble.backends.cuda.forest.summary import Selection
from gpuensemble.backends.portable.forest.medians import find_medians
from gpuensemble.backends.protocol.forest import NodeMedians, RowStatistics


def frontier_medians(rows: RowStatistics, frontier: Selection, of_parents: Array) -> NodeMedians:
    xp, table, through = array_namespace(of_parents), frontier.table, frontier.items_through
    if (n_items := int(through[-1])) == 0:
        return NodeMedians(*[of_parents] * len(NodeMedians._fields))
    numbers = xp.arange(n_items)
    node = xp.searchsorted(through, numbers, side="right")
    ends = xp.take(table.begin, frontier.nodes) + xp.take(table.n_rows, frontier.nodes)
    items = xp.take(frontier.items, xp.take(ends - through, node) + numbers)
    weights = xp.take(rows.weights, row_of(items)) * count_of(items)
    return find_medians(node, xp.take(rows.target, row_of(items), axis=0), weights, of_parents)
