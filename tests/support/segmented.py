"""Runs the K-grouped (segmented) matmul, which has no public function of its own, and gives its float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from support.oracles import oracle


@functools.partial(jax.jit, static_argnames=("implementation", "dtype", "input_format", "config"))
def segmented(x, w, bounds, implementation, dtype=jnp.float32, input_format=None, config=None):
    """Returns `[E, M, N]`: the matmul of `x` and `w` over each of the E ranges of K between `bounds`."""
    options = MatmulOptions(None, implementation, config, input_format and Format(input_format))
    site = Site(registry.platform_of(implementation) if implementation in registry.BACKENDS else "cpu")
    operands = KGroupedOperands(x, w, None, options, jnp.asarray(bounds, jnp.int32))
    (result,) = lower_matmul(operands, (), Program.cast(np.dtype(dtype)), site)
    return result


class SegmentedProduct(oracle.Product):
    """A `SegmentedProduct` holds the float64 result of `segmented`, and the bound on its error.

    On FP8 tensor cores an MX element is folded under the scale of its whole row, and not of its segment.
    """

    def __init__(self, x, w, bounds, implementation):
        is_tight = implementation != "sm90" or (x.format, w.format) not in oracle.FP8_PAIRS
        is_mx, x, w = x.format in oracle.MX, oracle.values(x), oracle.values(w)
        maxima = oracle.row_tops(x, w) if is_mx else None
        self.exact, self.bound = np.zeros((2, len(bounds) - 1, len(x), w.shape[1]))
        for i in np.flatnonzero(np.diff(bounds) > 0):
            k = slice(bounds[i], bounds[i + 1])
            self.exact[i], self.bound[i] = oracle._bounded(x[:, k], w[k], 0.0, is_tight, True, maxima)
