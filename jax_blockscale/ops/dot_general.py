"""`make_dot_general`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.ops import arguments
from jax_blockscale.ops.matmul import matmul
from jax_blockscale.ops.recipe import Recipe, as_recipe, check_key
from jax_blockscale.sharding.axes import as_spec
from jax_blockscale.sharding.types import with_cuts


def make_dot_general(recipe: Recipe | str, *, key: jax.Array | None = None) -> Callable[..., jax.Array]:
    """A `lax.dot_general` that trains by `recipe`, with `lhs` as the activations and `rhs` as the weights.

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
        shape = jax.eval_shape(lambda a, b: lax.dot_general(a, b, dimension_numbers), *shapes).shape
        x, w = _as_matrices(lhs, rhs, dimension_numbers)

        kept = lhs.ndim - len(dimension_numbers[0][0])
        cuts, spec = arguments.out_cuts(out_sharding, len(shape), (lhs, rhs)), None
        if cuts is not None:  # of the weight's free axes, only the first can stay sharded while they are merged
            merged = (*cuts[:kept], *[()] * (x.ndim - 1 - kept), *(cuts[kept : kept + 1] or [()]))
            spec = as_spec(merged)
        if isinstance(precision, tuple | list):
            precision = "highest" if {"highest", lax.Precision.HIGHEST} & {*precision} else None
        dtype = jnp.result_type(lhs, rhs) if preferred_element_type is None else preferred_element_type
        y = matmul(x, w, recipe=recipe, key=key, out_dtype=dtype, precision=precision, out_sharding=spec).reshape(shape)
        return y if cuts is None else with_cuts(y, cuts)

    return dot_general


def _as_matrices(lhs: jax.Array, rhs: jax.Array, numbers: lax.DotDimensionNumbers) -> tuple[jax.Array, jax.Array]:
    """`[batch..., free..., K]` and `[batch..., ones..., K, N]`. The tokens stay apart, as they may be sharded."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = numbers
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in (*lhs_contracted, *lhs_batch)]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in (*rhs_contracted, *rhs_batch)]
    batch, tokens = ([lhs.shape[axis] for axis in axes] for axes in (lhs_batch, lhs_free))
    depth, columns = (math.prod(rhs.shape[axis] for axis in axes) for axes in (rhs_contracted, rhs_free))
    x = lhs.transpose(*lhs_batch, *lhs_free, *lhs_contracted).reshape(*batch, *(tokens or [1]), depth)
    w = rhs.transpose(*rhs_batch, *rhs_contracted, *rhs_free).reshape(*batch, depth, columns)
    return x, jnp.expand_dims(w, range(len(batch), x.ndim - 2))
