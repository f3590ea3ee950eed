"""Checks all that a user expects of a whole model under `quantize_params` and `intercept`."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.intercepted import assert_close, assert_packed, epilogues, in_float64, is_quantized

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS = 48, 32, 2, 64, 3
TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 47, 0]], np.int32)
BIAS, GELU = {"add"}, {"add", "mul", "integer_pow", "tanh"}


def randomized(rng, tree):
    """Gives every float array, abstract or not, random values. Stock layers would start with biases of zero."""

    def random(path, leaf):
        if not _is_plain_float(leaf):
            return leaf
        is_gain = any(name in jax.tree_util.keystr(path) for name in ("scale", "norm.weight"))
        return jnp.asarray(is_gain + rng.standard_normal(leaf.shape, np.float32) / 8)

    return jax.tree.map_with_path(random, tree)


def packed_everywhere(model, params, *args):
    """Quantizes every weight. Returns the result, and the blocked axes of each by the path that `format` was given."""
    paths = []
    packed = jbs.quantize_params(model, params, *args, format=lambda path, weight: paths.append(path) or "nvfp4")
    weights = filter(is_quantized, jax.tree.leaves(packed, is_quantized))
    return packed, {path: weight.axis for path, weight in zip(paths, weights, strict=True)}


def assert_calibrates(model, params, weights):
    """Checks that calibration reaches this many layers, lowers each one's error, and keeps the tree as it is."""
    tokens = np.random.default_rng(0).integers(0, 8, (4, *TOKENS.shape), np.int32).repeat(4, axis=1)
    nearest = jbs.quantize_params(model, params, tokens[0], format="mxfp4")
    packed, errors = jbs.calibrate(model, nearest, params, [(batch,) for batch in tokens])
    assert jax.tree.structure(packed) == jax.tree.structure(nearest)
    assert len(errors) == weights, errors
    assert all(error.after < error.before for error in errors)
    expected = exact(model, params, tokens[0])
    after, before = (np.linalg.norm(exact(model, each, tokens[0]) - expected) for each in (packed, nearest))
    assert after < before


def split(tree, is_taken):
    """Returns the leaves that are taken, and a function that gives the tree with others in their place."""
    leaves, structure = jax.tree.flatten(tree, is_quantized)

    def merge(taken):
        taken = iter(taken)
        return structure.unflatten(next(taken) if is_taken(leaf) else leaf for leaf in leaves)

    return [*filter(is_taken, leaves)], merge


def _is_array(leaf):
    return hasattr(leaf, "dtype")


def _is_plain_float(leaf):
    return _is_array(leaf) and not is_quantized(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _of_arrays(function, params):
    """Returns `function` of a list of arrays, and that list. `jit` would refuse an Equinox module's other leaves."""
    arrays, merge = split(params, _is_array)
    return (lambda arrays, *args: function(merge(arrays), *args)), arrays


def exact(model, params, *args):
    """Runs a model as it is written, in float64."""
    return in_float64(*_of_arrays(model, params), *args)


def assert_runs_packed(model, packed, *args, ops, fused):
    """Checks that `explain` shows exactly `ops`, so nothing is expanded, and that these epilogues run, in any order."""
    assert_packed(jbs.explain(jbs.intercept(model), packed, *args), *ops)
    found = epilogues(*_of_arrays(jbs.intercept(model), packed), *args)
    assert sorted(map(sorted, found)) == sorted(map(sorted, fused)), found


def assert_gradients_close(model, packed, *args):
    """Compares the gradients of a loss, with respect to every plain leaf, with those in float64."""

    arrays, merge = split(packed, _is_array)
    plain, frozen = (
        [each if is_plain == _is_plain_float(each) else None for each in arrays] for is_plain in (True, False)
    )

    def gradients(function):
        def loss(plain, frozen):
            params = merge(own if other is None else other for own, other in zip(plain, frozen, strict=True))
            return -jax.nn.log_softmax(function(params, *args))[..., 0].mean()

        # Some gradients, such as that of the keys' bias, are zero but for rounding. So all share one bound.
        return lambda *arrays: jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(jax.grad(loss)(*arrays)))])

    assert_close(jax.jit(gradients(jbs.intercept(model)))(plain, frozen), in_float64(gradients(model), plain, frozen))
