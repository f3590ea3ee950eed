"""Makes weights that take each path of a dgrad kernel. They are `[..., K, N]`, and a *row* is one N of them."""

import numpy as np

import jax_blockscale as jbs
from support.operands import random_weight
from support.oracles import oracle


class Leaves:
    """`Leaves` holds a random weight's packed arrays in NumPy, with the rows first, for a test to change."""

    def __init__(self, rng, format, *shape):
        self.format, self.length = format, shape[-2]
        packed = random_weight(rng, format, *shape).to_packed()
        self.data, self.scales, self.tensor_scale = (None if leaf is None else np.array(leaf) for leaf in packed)

    def weight(self):
        options = {"tensor_scale": self.tensor_scale, "length": self.length}
        return jbs.from_packed(self.data, self.scales, self.format, **options).mT

    def share_float_scales(self, matrices, rows):
        """Gives each run of so many `rows` one float32 scale, as in weights that were quantized apart and joined."""
        if self.format not in oracle.MX and self.format != "fp8_128x128":
            scales = self.tensor_scale if self.format == "nvfp4" else self.scales
            scales[matrices] = scales[matrices][:, np.arange(scales.shape[1]) // rows * rows]

    def spoil(self, matrix):
        """Puts values that are not finite in a few rows and columns of one matrix."""
        definition = oracle.FORMATS[self.format]
        codes = np.flatnonzero(~np.isfinite(definition.values))
        places = np.arange(len(codes))
        self.data[matrix, 5 * places + 2, 9 * places + 3] = codes
        if definition.scale_values is not None:
            self.scales[matrix, -1, 1] = 0xFF
        elif definition.block is not None:
            self.scales[matrix, -1, 1] = np.nan


def mixed_weight(rng, format, *shape):
    """Returns a stack whose even matrices are regular. The odd ones are not, and the first of them is not finite."""
    leaves = Leaves(rng, format, *shape)
    leaves.share_float_scales(slice(None, None, 2), rows=192)
    leaves.spoil(matrix=1)
    return leaves.weight()


def nan_for_infinity(array):
    """Returns the float64 values of an array, with NaN for all that are not finite."""
    values = oracle.values(array)
    return np.where(np.isfinite(values), values, np.nan)
