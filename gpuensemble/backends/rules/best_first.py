"""Best-first growth within a level loop. These are table rules, over a tree's nodes.

A split does not depend on when it is made. So each level replays best-first growth over the gains
known so far, and splits the frontier nodes that it reaches. Deeper gains can only displace those,
never bring others in, and a last replay says which splits to undo.
"""

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.rules.record import NO_GAIN, Node, make_leaf
from gpuensemble.backends.rules.splits import LEAF


def comes_first(nodes: list[Node], node: int, other: int) -> bool:
    gain = nodes[node].gain
    other_gain = nodes[other].gain
    return gain > other_gain or (gain == other_gain and node < other)


def push_node(nodes: list[Node], heap: IntPointer, size: int, node: int) -> int:
    """Add a node to a binary heap if it is worth splitting, and return the heap's size."""
    if nodes[node].gain == NO_GAIN:
        return size
    place = size
    while place > 0 and comes_first(nodes, node, heap[(place - 1) >> 1]):
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = node
    return size + 1


def drop_top(nodes: list[Node], heap: IntPointer, size: int) -> None:
    """Remove the first node from a heap, which then has `size` nodes."""
    node = heap[size]
    place = 0
    child = 1
    while child < size:
        if child + 1 < size and comes_first(nodes, heap[child + 1], heap[child]):
            child += 1
        if comes_first(nodes, node, heap[child]):
            child = size
        else:
            heap[place] = heap[child]
            place = child
            child = 2 * place + 1
    heap[place] = node


def choose_best_first(nodes: list[Node], heap: IntPointer, max_leaves: int) -> None:
    """Set NO_GAIN at and below the nodes that are not reached. `heap` holds `max_leaves`."""
    size = push_node(nodes, heap, 0, 0)
    n_leaves = 1
    while size > 0 and n_leaves < max_leaves:
        best = nodes[heap[0]]
        size -= 1
        drop_top(nodes, heap, size)
        n_leaves += 1
        if best.feature != LEAF:
            size = push_node(nodes, heap, size, best.left)
            size = push_node(nodes, heap, size, best.left + 1)
    for place in range(size):
        nodes[heap[place]].gain = NO_GAIN
    n_nodes = 1
    node = 0
    while node < n_nodes:
        if nodes[node].feature != LEAF:
            if nodes[node].gain == NO_GAIN:
                nodes[n_nodes].gain = NO_GAIN
                nodes[n_nodes + 1].gain = NO_GAIN
            n_nodes += 2
        node += 1


def undo_unchosen(nodes: list[Node]) -> int:
    """Make leaves of the nodes at NO_GAIN, close the gaps below them, and return the size."""
    n_nodes = 1
    node = 0
    while node < n_nodes:
        if nodes[node].gain == NO_GAIN:
            make_leaf(nodes[node])
        else:
            # The order of nodes is kept, so nothing is overwritten that is still needed.
            left = nodes[node].left
            nodes[n_nodes] = nodes[left]
            nodes[n_nodes + 1] = nodes[left + 1]
            nodes[node].left = n_nodes
            n_nodes += 2
        node += 1
    return n_nodes
