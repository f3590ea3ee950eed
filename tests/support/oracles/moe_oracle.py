"""Makes random MoE layers with the activation of gpt-oss, and checks their results in NumPy float64."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.generators import epilogue_cases
from support.oracles import oracle

GPT_OSS = functools.partial(jbs.swiglu, alpha=1.702, limit=7.0, offset=1.0)


def gpt_oss(y):
    """Returns the activation `GPT_OSS` of `y`, computed in NumPy."""
    gate, up = np.minimum(y[..., ::2], 7), np.clip(y[..., 1::2], -7, 7)
    return gate * epilogue_cases.sigmoid(1.702 * gate) * (up + 1)


class Layer(NamedTuple):
    """A `Layer` holds the array arguments of `moe`."""

    x: Any
    gate_up: Any
    down: Any
    expert_ids: Any
    expert_weights: Any
    gate_up_bias: Any
    down_bias: Any

    @classmethod
    def random(cls, rng, tokens=(37,), top_k=3, experts=5, k=96, hidden=64, n=72, dtype=jnp.float32, format="mxfp4"):
        def scaled_normal(*shape, scale=1.0):
            return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(dtype))

        shapes = ((k, 2 * hidden), (hidden, n))
        weights = (jbs.quantize(scaled_normal(experts, *shape, scale=0.3), format, axis=1) for shape in shapes)
        ids = rng.integers(0, experts, (*tokens, top_k))
        biases = scaled_normal(experts, 2 * hidden), scaled_normal(experts, n)
        return cls(scaled_normal(*tokens, k), *weights, ids, scaled_normal(*tokens, top_k), *biases)

    def run(self, **options):
        return jbs.moe(**self._asdict(), activation=GPT_OSS, precision="highest", **options)

    def assert_gives(self, result, offset=0):
        """Asserts that `result` is this layer's output, where `offset` is the id of its first expert.

        The bound propagates the two matmuls' errors, and three roundings, to the result.
        """
        x, gate_up, down, ids, weights, gate_up_bias, down_bias = map(oracle.values, self)
        rounding, exact, bound = float(jnp.finfo(self.x.dtype).eps) / 2, *np.zeros((2, *result.shape))
        for *token, choice in np.ndindex(weights.shape):
            if not 0 <= (expert := int(ids[*token, choice]) - offset) < len(down):
                continue
            first = oracle.Product(x[*token], gate_up[expert], gate_up_bias[expert])
            hidden = gpt_oss(first.exact)
            # The activation's slope is under 9 in the gate and at most 7 in the up projection.
            moved = 9 * first.bound[::2] + 7 * first.bound[1::2] + (rounding + 1e-5) * np.abs(hidden) + 1e-5
            second, weight = oracle.Product(hidden, down[expert], down_bias[expert]), weights[*token, choice]
            exact[*token] += weight * second.exact
            bound[*token] += abs(weight) * (
                second.bound + moved @ np.abs(down[expert]) + rounding * np.abs(second.exact)
            )
        assert (result.dtype, result.shape) == (self.x.dtype, (*x.shape[:-1], down.shape[-1]))
        epilogue_cases.assert_close(result, exact, bound)
