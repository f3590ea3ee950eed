"""Computes attention's gradients in NumPy float64, from the whole matrix of probabilities."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from support.oracles import oracle
from support.oracles.attention_oracle import Attention

_DEVIATIONS = 3  # each rounding is at most `precision`, so this is at least five standard deviations of their sum


class Gradient(NamedTuple):
    """A `Gradient` is an exact gradient, and what is needed to bound a kernel's error."""

    exact: np.ndarray
    sensitivity: np.ndarray  # how far it moves for independent relative changes of one in every term

    def check(self, result, precision):
        """Asserts that `result` is right, but for a relative error of `precision` in each term and its own rounding."""
        assert result.shape == self.exact.shape
        rounding = max(float(jnp.finfo(result.dtype).eps) / 2, precision) * np.abs(self.exact) * 1.01
        bound = _DEVIATIONS * precision * self.sensitivity + rounding
        bound += 2.0**-20 * (result.dtype == jnp.float16) * (self.sensitivity > 0)  # its small terms are subnormal
        wrong = ~(np.abs(oracle.values(result) - self.exact) <= bound)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"

    def relative_error(self, result):
        return np.linalg.norm(oracle.values(result) - self.exact) / np.linalg.norm(self.exact)


def gradients(cotangent, query, key, value, **options):
    """Returns the `Gradient`s of the query, key, value and sinks by name, for `dot_product_attention`'s arguments."""
    forward = Attention.of(query, key, value, **options)
    p, kv_heads = forward.weights, key.shape[2]
    group, cap = query.shape[2] // kv_heads, options.get("logits_soft_cap")
    scale = options.get("scale", query.shape[-1] ** -0.5)
    q, do, out = (oracle.values(x).swapaxes(1, 2) for x in (query, cotangent, forward.out))
    k, v = (oracle.values(x).repeat(group, 2).swapaxes(1, 2) for x in (key, value))

    slope = scale * (1 if cap is None else 1 - np.tanh(scale * q @ k.mT / cap) ** 2)
    dp, delta = do @ v.mT, (do * out).sum(axis=-1, keepdims=True)
    ds = p * (dp - delta) * slope
    # The result, which delta comes from, was summed from rounded probabilities and then rounded.
    delta_variance = (do**2 * (p**2 @ v**2 + out**2)).sum(axis=-1, keepdims=True)
    shifts = (p * slope) ** 2 * delta_variance

    def of_keys(exact, variance):
        exact, variance = (x.reshape(len(x), kv_heads, group, *x.shape[2:]).sum(2) for x in (exact, variance))
        return Gradient(exact.swapaxes(1, 2), np.sqrt(variance).swapaxes(1, 2))

    dq_variance = ds**2 @ k**2 + delta_variance * ((p * slope) @ k) ** 2
    sunk = (1 - p.sum(axis=-1, keepdims=True)) * p.any(axis=-1, keepdims=True)
    return {
        "query": Gradient((ds @ k).swapaxes(1, 2), np.sqrt(dq_variance + shifts @ k**2).swapaxes(1, 2)),
        "key": of_keys(ds.mT @ q, (ds**2 + shifts).mT @ q**2),
        "value": of_keys(p.mT @ do, p.mT**2 @ do**2),
        "sinks": Gradient(-(sunk * delta).sum((0, 2, 3)), np.sqrt((sunk**2 * delta_variance).sum((0, 2, 3)))),
    }
