"""Makes inputs on which calibration gains much, and measures what a quantized model loses on them."""

import jax
import numpy as np

import jax_blockscale as jbs
from support.intercepted import in_float64, is_quantized
from support.oracles import oracle

D = 64


def correlated(rng, *shape, seed=1):
    """Returns tokens that lie near a subspace of eight dimensions, which `seed` decides."""
    basis = np.random.default_rng(seed).standard_normal((8, shape[-1])) / 8**0.5
    return (rng.standard_normal((*shape[:-1], 8)) @ basis + rng.standard_normal(shape) / 16).astype(np.float32)


def calibrated(model, params, *batches, format="nvfp4"):
    """Returns the parameters as rounded to nearest and as calibrated, and the errors."""
    batches = [batch if isinstance(batch, tuple) else (batch,) for batch in batches]
    nearest = jbs.quantize_params(model, params, *batches[0], format=format)
    return nearest, *jbs.calibrate(model, nearest, params, batches)


def loss(model, packed, params, *args):
    """Returns the relative RMS error of a model's result, in float64."""
    exact = in_float64(model, params, *args)
    return np.linalg.norm(in_float64(model, packed, *args) - exact) / np.linalg.norm(exact)


def assert_same_values(a, b):
    for left, right in zip(jax.tree.leaves(a, is_quantized), jax.tree.leaves(b, is_quantized), strict=True):
        np.testing.assert_array_equal(oracle.values(left), oracle.values(right))
