"""Holds prologues that run on JAX's arrays and on NumPy's float64 ones alike, and checks a product after one."""

import jax.numpy as jnp
import numpy as np

from support.oracles import oracle


def rms_norm(xp, h, gain):
    return h / xp.sqrt(xp.mean(h * h, axis=-1, keepdims=True) + 1e-5) * gain


def layer_norm(xp, h, gain):
    return (h - xp.mean(h, axis=-1, keepdims=True)) / xp.sqrt(xp.var(h, axis=-1, keepdims=True) + 1e-5) * gain + 0.5


def softmax(xp, h, gain):
    terms = xp.exp(h * gain - xp.max(h * gain, axis=-1, keepdims=True))
    return terms / xp.sum(terms, axis=-1, keepdims=True)


def gated(xp, h, gain):
    return xp.where(h > 0, h, 0.25 * h) * gain - xp.min(h, axis=-1, keepdims=True)


def after_a_roll(xp, h, gain):
    return rms_norm(xp, xp.roll(h, 1, axis=-1), gain)


ALL = (rms_norm, layer_norm, softmax, gated, after_a_roll)


def in_jax(function, gain, dtype):
    return lambda h: function(jnp, h.astype(jnp.float32), gain.reshape((1,) * (h.ndim - 1) + (-1,))).astype(dtype)


def product(function, h, gain, dtype, w, make=oracle.Product):
    """Returns the product after a prologue. Each activation may be off by its own rounding, and by float32's errors."""
    x = function(np, oracle.values(h), oracle.values(gain))
    moved = float(jnp.finfo(dtype).eps) / 2 * np.abs(x) + 2.0**-19 * np.abs(x).max(axis=-1, keepdims=True)
    exact = make(x, w)
    exact.bound += make(moved + float(jnp.finfo(dtype).smallest_subnormal), np.abs(oracle.values(w))).exact
    return exact
