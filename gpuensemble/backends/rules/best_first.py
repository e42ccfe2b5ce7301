"""Best-first growth within a level loop. These are table rules, over a tree's `record`.

A split does not depend on when it is made. So each level replays best-first growth over the gains
known so far, and splits the frontier nodes that it reaches. Deeper gains can only displace those,
never bring others in, and a last replay says which splits to undo.
"""

from gpuensemble.backends.rules.ops import Number
from gpuensemble.backends.rules.record import (
    FEATURE,
    FLOAT_FIELDS,
    GAIN,
    LEFT,
    NO_GAIN,
    NODE_FIELDS,
    clear_test,
)
from gpuensemble.backends.rules.splits import LEAF


def comes_first(floats: Number, node: Number, other: Number) -> Number:
    gain = floats[node * FLOAT_FIELDS + GAIN]
    other_gain = floats[other * FLOAT_FIELDS + GAIN]
    return gain > other_gain or (gain == other_gain and node < other)


def push_node(floats: Number, heap: Number, size: Number, node: Number) -> Number:
    """Add a node to a binary heap if it is worth splitting, and return the heap's size."""
    if floats[node * FLOAT_FIELDS + GAIN] == NO_GAIN:
        return size
    place = size
    while place > 0 and comes_first(floats, node, heap[(place - 1) >> 1]):
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = node
    return size + 1


def drop_top(floats: Number, heap: Number, size: Number) -> None:
    """Remove the first node from a heap, which then has `size` nodes."""
    node = heap[size]
    place = 0
    child = 1
    while child < size:
        if child + 1 < size and comes_first(floats, heap[child + 1], heap[child]):
            child += 1
        if comes_first(floats, node, heap[child]):
            child = size
        else:
            heap[place] = heap[child]
            place = child
            child = 2 * place + 1
    heap[place] = node


def choose_best_first(nodes: Number, floats: Number, heap: Number, max_leaves: Number) -> None:
    """Set NO_GAIN at and below nodes that wait in vain. `heap` is scratch for `max_leaves`."""
    size = push_node(floats, heap, 0, 0)
    n_leaves = 1
    while size > 0 and n_leaves < max_leaves:
        at = heap[0] * NODE_FIELDS
        size -= 1
        drop_top(floats, heap, size)
        n_leaves += 1
        if nodes[at + FEATURE] != LEAF:
            size = push_node(floats, heap, size, nodes[at + LEFT])
            size = push_node(floats, heap, size, nodes[at + LEFT] + 1)
    for place in range(size):
        floats[heap[place] * FLOAT_FIELDS + GAIN] = NO_GAIN
    n_nodes = 1
    node = 0
    while node < n_nodes:
        if nodes[node * NODE_FIELDS + FEATURE] != LEAF:
            if floats[node * FLOAT_FIELDS + GAIN] == NO_GAIN:
                floats[n_nodes * FLOAT_FIELDS + GAIN] = NO_GAIN
                floats[(n_nodes + 1) * FLOAT_FIELDS + GAIN] = NO_GAIN
            n_nodes += 2
        node += 1


def undo_unchosen(nodes: Number, floats: Number) -> Number:
    """Make leaves of the nodes at NO_GAIN, close the gaps below them, and return the size."""
    n_nodes = 1
    node = 0
    while node < n_nodes:
        if floats[node * FLOAT_FIELDS + GAIN] == NO_GAIN:
            clear_test(nodes, node)
        else:
            # The order of nodes is kept, so nothing is overwritten that is still needed.
            left = nodes[node * NODE_FIELDS + LEFT]
            for field in range(2 * NODE_FIELDS):
                nodes[n_nodes * NODE_FIELDS + field] = nodes[left * NODE_FIELDS + field]
            for field in range(2 * FLOAT_FIELDS):
                floats[n_nodes * FLOAT_FIELDS + field] = floats[left * FLOAT_FIELDS + field]
            nodes[node * NODE_FIELDS + LEFT] = n_nodes
            n_nodes += 2
        node += 1
    return n_nodes
