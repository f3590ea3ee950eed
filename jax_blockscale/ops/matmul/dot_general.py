"""Defines `make_dot_general`, which brings a training recipe to code that takes a `lax.dot_general`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.ops.matmul.contraction import Fold
from jax_blockscale.ops.matmul.recipe import Recipe, as_recipe, check_key


def make_dot_general(recipe: Recipe | str, *, key: jax.Array | None = None) -> Callable[..., jax.Array]:
    """Returns a `lax.dot_general` that trains by `recipe`, with `lhs` as the activations and `rhs` as the weights.

    Several contracted axes are blocked as one, in the order in which they are given.

    Args:
        recipe: "mxfp8", "fp8", "nvfp4", "mxfp4" or a `Recipe`.
        key: for a recipe that rounds stochastically. It should differ by step and by layer.

    >>> make_dot_general("mxfp8")(jnp.ones((32, 2)), jnp.ones((32, 1)), (((0,), (0,)), ((), ())))
    Array([[32.],
           [32.]], dtype=float32)
    """
    recipe = as_recipe(recipe)
    check_key(key, recipe)

    def dot_general(
        lhs: ArrayLike,
        rhs: ArrayLike,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: Any = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        lhs, rhs = checks.float_array(lhs, "lhs"), checks.float_array(rhs, "rhs")
        shapes = (jax.ShapeDtypeStruct(side.shape, jnp.float32) for side in (lhs, rhs))
        jax.eval_shape(lambda a, b: lax.dot_general(a, b, dimension_numbers), *shapes)  # for its checks
        (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
        fold = Fold(rhs.shape, tuple(rhs_contracted), tuple(rhs_batch))
        dtype = jnp.result_type(lhs, rhs) if preferred_element_type is None else preferred_element_type
        multiply = functools.partial(matmul, recipe=recipe, key=key, out_dtype=dtype, precision=precision)
        return fold.contract(multiply, lhs, fold.matrix(rhs), lhs_contracted, lhs_batch, out_sharding=out_sharding)

    return dot_general
