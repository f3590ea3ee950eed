"""Makes a layer of plain experts with a cotangent, and checks its three matmuls in NumPy float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.operands import host_normal
from support.oracles import oracle


class PlainExperts(NamedTuple):
    """`PlainExperts` holds the arrays of a `ragged_dot` and of its backward pass."""

    x: Any
    w: Any
    bias: Any
    cotangent: Any
    sizes: Any
    offset: Any

    @classmethod
    def random(cls, rng, sizes, k, n, dtype=jnp.bfloat16, w_dtype=None):
        """Returns a layer whose first and last groups are not local. Rows in no local group hold NaN."""
        m, experts = int(np.sum(sizes)) + 5, len(sizes) - 2
        x, cotangent = (host_normal(rng, m, width, dtype=dtype) for width in (k, n))
        is_outside = oracle.experts_of_rows(sizes, m, experts, 1) < 0
        x[is_outside] = cotangent[is_outside] = np.nan
        w, bias = host_normal(rng, experts, k, n, dtype=w_dtype or dtype), host_normal(rng, experts, n)
        return cls(x, w, bias, cotangent, np.asarray(sizes, np.int32), np.int32(1))

    def passes(self, **options):
        """Returns the result, and the gradients of x, w and the bias."""

        def layer(x, w, bias):
            return jbs.ragged_dot(x, w, self.sizes, group_offset=self.offset, bias=bias, **options)

        y, pull_back = jax.vjp(layer, self.x, self.w, self.bias)
        return y, *pull_back(self.cotangent)

    def forward(self):
        return oracle.RaggedProduct(self.x, self.w, self.sizes, self.bias, self.offset)

    def dgrad(self):
        return oracle.RaggedProduct(self.cotangent, self.w.mT, self.sizes, offset=self.offset)

    def assert_wgrad(self, gradient, x=None):
        """Asserts that `gradient` is each group's `x.T @ cotangent`. An empty group's bound is zero."""
        x, experts = self.x if x is None else x, len(self.w)
        owners = oracle.experts_of_rows(self.sizes, len(x), experts, self.offset)
        for expert, own in zip(range(experts), np.asarray(gradient), strict=True):
            oracle.Product(x[owners == expert].T, self.cotangent[owners == expert]).assert_is(own, expert)

    def assert_gives(self, y, x_gradient, w_gradient, bias_gradient):
        assert [each.dtype for each in (x_gradient, w_gradient, bias_gradient)] == [each.dtype for each in self[:3]]
        self.forward().assert_is(y)
        self.dgrad().assert_is(x_gradient)
        self.assert_wgrad(w_gradient)
        self.assert_wgrad(np.asarray(bias_gradient)[:, None], np.ones((len(self.x), 1)))
