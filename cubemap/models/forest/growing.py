"""Grow one classification tree (Breiman's CART) until its leaves are pure.

A node sorts its samples by each feature that it tries, which is nearly all the work. Values are
therefore ranked once for the whole forest, and a node sorts small integers by their digits. The
Gini impurity on each side of a cut follows from two sums of squares, updated a sample at a time.
Features are drawn and ties are broken as in scikit-learn, so that the trees are the same.
"""

import math
from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from cubemap.compiling import kernel

NODE = np.dtype(
    [
        *((name, "i4") for name in ("start", "stop", "depth", "left", "right", "feature")),
        *((name, "i4") for name in ("below", "above", "n_flat")),
        ("missing_left", "?"),
    ],
    align=True,
)
"""A node holds `order[start:stop]`. A split cuts between two ranks, and a leaf has no `left`.
`n_flat` features are known to have one value in it."""
# A sample is sorted as one word: its rank, then how often it was drawn, then its class.
_RANK, _DRAWS, _CLASS_BITS, _LOW_BITS = 32, 8, 0xFF, 0xFFFFFFFF
_FEW, _WIDEST_DIGIT = 20, 11

Array = NDArray[Any]
_kernel = kernel(error_model="numpy")


@_kernel
def grow_tree(
    ranks: Array, missing: Array, classes: Array, draws: Array, n_classes: int, seed: int
) -> tuple[Array, Array]:
    """The nodes, and the order of the drawn samples that they refer to.

    `ranks` is (feature, sample), and `missing` each feature's rank for no value, its highest.
    """
    order = np.flatnonzero(draws).astype(np.uint32)
    labels = (draws << _DRAWS | classes).astype(np.uint32)
    nodes, n_nodes = np.zeros(2 * len(order), NODE), 1
    nodes[0].stop = len(order)
    features, random = np.arange(len(ranks)), np.array([max(seed, 1)])
    scratch = np.empty((2, len(order)), np.int64), np.empty(1 << _WIDEST_DIGIT, np.int32)
    counts, waiting = np.zeros((2, n_classes), np.int64), [0]
    while waiting:
        node = nodes[waiting.pop()]
        samples = order[node.start : node.stop]
        counts[0] = 0
        for sample in samples:
            counts[0, classes[sample]] += draws[sample]
        if counts[0].max() == counts[0].sum():
            continue
        given = ranks, missing, labels, counts, scratch
        if _choose_split(node, samples, features, random, *given):
            middle = node.start + _divide(samples, ranks[node.feature], missing[node.feature], node)
            node.left, node.right, n_nodes = n_nodes, n_nodes + 1, n_nodes + 2
            left, right = nodes[node.left], nodes[node.right]
            left.start, left.stop, right.start, right.stop = node.start, middle, middle, node.stop
            left.depth = right.depth = node.depth + 1
            left.n_flat = right.n_flat = node.n_flat
            waiting += [n_nodes - 1, n_nodes - 2]
    return nodes[:n_nodes], order


@_kernel
def _choose_split(
    node: Any,
    samples: Array,
    features: Array,
    random: Array,
    ranks: Array,
    missing: Array,
    labels: Array,
    counts: Array,
    scratch: Any,
) -> bool:
    """Draw the square root of the features, and more until one is not flat.

    `features` starts with those that are flat, and those that have been tried move to its end.
    """
    inherited = np.int64(node.n_flat)
    best, n_drawn, n_passed, untried = -np.inf, 0, 0, len(features)
    while untried > node.n_flat and (n_drawn < int(math.sqrt(len(features))) or best == -np.inf):
        n_drawn, n_found = n_drawn + 1, node.n_flat - inherited
        place = n_passed + _next_random(random) % (untried - n_found - n_passed)
        if place < inherited:
            n_passed += 1
            continue
        place += n_found
        feature = features[place]
        words = _sorted(samples, ranks[feature], labels, scratch)
        if words[0] >> _RANK == words[-1] >> _RANK:
            aside, node.n_flat = int(node.n_flat), node.n_flat + 1
        else:
            aside = untried = untried - 1
            best = _try_feature(node, feature, words, missing[feature], counts, best)
        features[place], features[aside] = features[aside], feature
    return best > -np.inf


@_kernel
def _try_feature(
    node: Any, feature: int, words: Array, missing: int, counts: Array, best: float
) -> float:
    """Give `node` the feature's best split, if that scores above `best`."""
    n, n_known = len(words), len(words)
    while words[n_known - 1] >> _RANK == missing:
        n_known -= 1
    for missing_left in range(1 + (n_known < n)):
        best, cut = _best_cut(words, n_known if missing_left else n, counts, best)
        if cut:
            node.feature = feature
            node.below, node.above = words[cut - 1] >> _RANK, words[cut] >> _RANK
            # If training had no missing value here, they go to the larger side.
            node.missing_left = missing_left if n_known < n else 2 * cut > n
    return best


@_kernel
def _best_cut(words: Array, stop: int, counts: Array, best: float) -> tuple[float, int]:
    """The cut in `words[:stop]` that scores above `best`, or 0. Words from `stop` on go left."""
    whole, left = counts[0], counts[1]
    left[:] = 0
    for word in words[stop:]:
        left[word & _CLASS_BITS] += (word & _LOW_BITS) >> _DRAWS
    n_left = n_right = left_squares = right_squares = cut = 0
    for each in range(len(whole)):
        n_left, left_squares = n_left + left[each], left_squares + left[each] ** 2
        rest = whole[each] - left[each]
        n_right, right_squares = n_right + rest, right_squares + rest**2
    for place in range(1, stop):
        word = words[uint64(place - 1)]
        own, drawn = uint64(word & _CLASS_BITS), (word & _LOW_BITS) >> _DRAWS
        left_squares += drawn * (2 * left[own] + drawn)
        right_squares -= drawn * (2 * (whole[own] - left[own]) - drawn)
        left[own] += drawn
        n_left, n_right = n_left + drawn, n_right - drawn
        score = -n_right * (1 - right_squares / n_right**2) - n_left * (
            1 - left_squares / n_left**2
        )
        if (score > best) & (word >> _RANK != words[uint64(place)] >> _RANK):
            best, cut = score, place
    return best, cut


@_kernel
def _sorted(samples: Array, ranks: Array, labels: Array, scratch: Any) -> Array:
    """The samples as words in order of rank: by insertion if they are few, else by digits."""
    n, ends = len(samples), scratch[1]
    words, spare = scratch[0][0, :n], scratch[0][1, :n]
    low, high = _LOW_BITS, 0
    for place in range(n):
        rank: Any = np.int64(ranks[samples[place]])
        words[place] = rank << _RANK | labels[samples[place]]
        low, high = min(low, rank), max(high, rank)
    if n <= _FEW:
        for place in range(1, n):
            word, free = words[place], place
            while free and words[uint64(free - 1)] > word:
                words[uint64(free)], free = words[uint64(free - 1)], free - 1
            words[uint64(free)] = word
        return words
    bits, widest = math.frexp(float(high - low))[1], min(math.frexp(float(n))[1] + 1, _WIDEST_DIGIT)
    passes = -(-bits // widest)
    width, base = -(-bits // max(passes, 1)), low << _RANK
    for shift in range(_RANK, _RANK + bits, max(width, 1)):
        mask = (1 << width) - 1
        ends[: mask + 1] = 0
        for place in range(n):
            ends[uint64(words[place] - base >> shift & mask)] += 1
        total = 0
        for digit in range(mask + 1):
            ends[digit], total = total, total + ends[digit]
        for place in range(n):
            own = uint64(words[place] - base >> shift & mask)
            spare[np.uint32(ends[own])] = words[place]
            ends[own] += 1
        words, spare = spare, words
    return words


@_kernel
def _divide(samples: Array, ranks: Array, missing: int, split: Any) -> int:
    """Move the samples that go left to the front, and count them."""
    n_left = 0
    for place in range(len(samples)):
        sample = samples[place]
        samples[place], samples[uint64(n_left)] = samples[uint64(n_left)], sample
        n_left += (ranks[sample] <= split.below) | (ranks[sample] == missing) & split.missing_left
    return n_left


@_kernel
def _next_random(state: Array) -> int:
    """31 bits of Marsaglia's xorshift32."""
    word = state[0]
    word ^= word << 13 & _LOW_BITS
    word ^= word >> 17
    word ^= word << 5 & _LOW_BITS
    state[0] = word
    return word & _LOW_BITS >> 1
