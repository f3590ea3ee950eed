"""Makes quantized arrays that are views of their stored matrices, with their values by NumPy's reshape and transpose.

A pattern such as "HS D -> H D S" gives the letters in each axis of the matrices, and then in each of the array. An axis
with no letters is "_".
"""

import math

import jax
import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.array.view import View
from support.oracles import oracle

SIZES = {"D": 40, "H": 3, "S": 8, "L": 2, "E": 2, "F": 5}
PATTERNS = {
    "heads": "HS D -> D H S",
    "output": "D HS -> H S D",
    "layers of heads": "L HS D -> L D H S",
    "stacked inside": "L F D -> D L F",
    "rows on both sides": "HS D -> H D S",
    "blocked apart": "D HS -> H D S",
    "blocked in reverse": "D HS -> S H D",
    "spanning": "E F D -> ED F",
    "spanning rows": "E F D -> EF D",
    "flat": "F D -> DF",
    "one row": "_ HS -> H S",
}


def viewed(rng, format, pattern, **sizes):
    """Returns a packed array of random codes, and its float64 values."""
    sizes = SIZES | sizes
    stored, own = ([axis.strip("_") for axis in side.split()] for side in pattern.split("->"))
    letters = "".join(stored)
    split = [sizes[letter] for letter in letters]
    to_stored, to_own = (View.merging(split, [map(letters.index, axis) for axis in axes]) for axes in (stored, own))
    matrices = oracle.random_quantized(rng, format, to_stored.shape)
    values = oracle.values(matrices).reshape(split).transpose([*map(letters.index, "".join(own))])
    shape = [math.prod(sizes[letter] for letter in axis) for axis in own]
    return storage.with_view(matrices, to_stored.inverse().then(to_own)), values.reshape(shape)


def random_pattern(rng, blocked, others):
    """Returns a pattern for matrices that are blocked along the letters `blocked`, up to its arrow."""
    blocked, others = ("".join(rng.permutation([*letters])) for letters in (blocked, others))
    first_row = rng.integers(len(others) + 1) if rng.random() < 0.6 else 0
    stacked = [others[:first_row]] if first_row and rng.random() < 0.2 else others[:first_row]
    return " ".join([*stacked, others[first_row:] or "_", blocked or "_"])


def assert_values(q, expected):
    assert q.shape == expected.shape
    np.testing.assert_array_equal(oracle.values(q), expected)


def assert_same(got, expected):
    """Checks that two arrays have the same bytes, and are the same view of them."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    oracle.assert_same_bytes(got, expected)
