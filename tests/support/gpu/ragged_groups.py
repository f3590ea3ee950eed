"""Defines the groups on which the `sm80` and `sm120` tests run their ragged kernels."""

import numpy as np

# These give every `tile_m`, groups of several tiles, and rows before and after the local groups.
SIZES = np.array([70, 1, 0, 8, 9, *range(31, 129, 16), 0, 0, 257, 3, 90], np.int32)
ROWS, EXPERTS = int(SIZES.sum()) + 5, len(SIZES) - 2
