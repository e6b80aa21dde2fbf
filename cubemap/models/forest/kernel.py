"""Apply a forest to a block of pixels at once, with one bit a pixel.

The set of pixels at a node is a mask, which a split divides with a few bitwise operations. Only
nodes that some pixel reaches are visited, so a deep tree costs no more than its pixels' paths.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from cubemap.models.forest.masks import BLOCK, WORDS, has_pixels, load, new_masks, no_pixels, store
from cubemap.models.forest.ranks import Comparisons, fill_table

# Enough pixels to pay for the calls from Python, and few enough for their ranks to stay in cache.
_CHUNK = 32 * BLOCK


def mean_votes(
    values: NDArray[Any],
    comparisons: Comparisons,
    starts: NDArray[np.int32],
    children: NDArray[np.int32],
    mixed: NDArray[np.float64],
) -> NDArray[np.float32]:
    """(class, n) from (feature, n) `values`. The other arrays are as in a valid `Forest`."""
    n_features, n_pixels = values.shape
    n_trees, n_classes = len(starts) - 1, mixed.shape[1]
    n_levels, n_slots = n_trees.bit_length(), 2 * int(np.diff(starts).max()) + 3
    table, ballots = new_masks(comparisons.n_rows), new_masks(n_classes)
    slots, nodes = new_masks(n_slots), np.zeros(n_slots, np.int32)
    counters = new_masks(n_classes * n_levels * 2)
    ranks = np.zeros((n_features, min(_CHUNK, n_pixels + -n_pixels % BLOCK)), np.uint32)
    votes = np.zeros((n_classes, BLOCK))
    result = np.empty((n_classes, n_pixels), np.float32)
    trees = (comparisons.rows, starts, children, mixed)
    for chunk in range(0, n_pixels, _CHUNK):
        comparisons.rank(values[:, chunk : chunk + _CHUNK], ranks)
        for block, first in enumerate(range(chunk, min(chunk + _CHUNK, n_pixels), BLOCK)):
            fill_table(ranks, block, comparisons.layout, table)
            _vote(table, *trees, slots, nodes, ballots, counters, votes)
            _finish(counters, votes, n_trees, result, first)
    return result


@njit(cache=True, nogil=True)
def _vote(
    table: Any,
    rows: Any,
    starts: Any,
    children: Any,
    mixed: Any,
    slots: Any,
    nodes: Any,
    ballots: Any,
    counters: Any,
    votes: Any,
) -> None:
    """Add the votes of pure leaves to `counters`, and those of mixed leaves to `votes`."""
    n_classes = len(ballots)
    for tree in range(len(starts) - 1):
        for slot in range(_descend(starts[tree], table, rows, children, slots, nodes), len(nodes)):
            leaf = ~nodes[np.uint64(slot)]
            if leaf < n_classes:
                store(ballots, leaf, load(ballots, leaf) | load(slots, slot))
            else:
                _share(slots, slot, mixed, leaf - n_classes, votes)
        _count(ballots, tree, counters)


@njit(inline="always")
def _descend(root: int, table: Any, rows: Any, children: Any, slots: Any, nodes: Any) -> int:
    """Take all pixels down one tree, breadth first. Returns the first slot that holds a leaf.

    Splits queue up from the first slot and leaves from the last. A child is always written, and
    kept only if it has pixels: a branch on that would be mispredicted half of the time.
    """
    store(slots, 0, ~no_pixels())
    nodes[0] = root
    head, tail, leaves = 0, 1, len(nodes) - 1
    while head < tail:
        node, here = np.uint32(nodes[np.uint64(head)]), load(slots, head)
        head += 1
        high, low, missing = rows[node, 0], rows[node, 1], rows[node, 2]
        passed = load(table, high) | load(table, high + 1) & load(table, low)
        left = here & (passed | load(table, missing))
        for side in range(2):
            child, pixels = children[node, side], here ^ left if side else left
            slot = leaves if child < 0 else tail
            store(slots, slot, pixels)
            nodes[np.uint64(slot)] = child
            tail += has_pixels(pixels) & (child >= 0)
            leaves -= has_pixels(pixels) & (child < 0)
    return leaves + 1


@njit(inline="always")
def _share(slots: Any, slot: int, mixed: Any, leaf: int, votes: Any) -> None:
    """Give each pixel in a slot the shares of a leaf that holds several classes."""
    for word in range(WORDS):
        bits = slots[slot, word]
        while bits:
            pixel = np.int64(trailing_zeros(bits)) * WORDS + word
            for each in range(len(votes)):
                votes[each, pixel] += mixed[leaf, each]
            bits &= bits - np.uint64(1)


@njit(inline="always")
def _count(ballots: Any, tree: int, counters: Any) -> None:
    """Move a tree's ballots into carry-save counters, at one addition a class on average.

    Each class has two masks of weight `2**level`. The second is full if that bit of `tree` is.
    """
    for each in range(len(ballots)):
        carry, row, full = load(ballots, each), each * (len(counters) // len(ballots)), tree
        store(ballots, each, no_pixels())
        while full & 1:
            one, other = load(counters, row), load(counters, row + 1)
            store(counters, row, one ^ other ^ carry)
            store(counters, row + 1, no_pixels())
            carry = one & other | (one ^ other) & carry
            row, full = row + 2, full >> 1
        store(counters, row + 1, carry)


@njit(cache=True, nogil=True)
def _finish(counters: Any, votes: Any, n_trees: int, result: Any, first: int) -> None:
    """Write a block's mean votes to `result` from column `first`, and start again from zero."""
    per_class = len(counters) // len(votes)
    for each in range(len(votes)):
        for row in range(per_class):
            counter, weight = each * per_class + row, float(1 << row // 2)
            if has_pixels(load(counters, counter)):
                for bit in range(64):
                    for word in range(WORDS):
                        is_set = counters[counter, word] & (np.uint64(1) << np.uint64(bit))
                        votes[each, bit * WORDS + word] += weight if is_set else 0.0
                store(counters, counter, no_pixels())
        for pixel in range(BLOCK):
            if first + pixel < result.shape[1]:
                result[each, np.uint64(first + pixel)] = votes[each, pixel] / n_trees
            votes[each, pixel] = 0
