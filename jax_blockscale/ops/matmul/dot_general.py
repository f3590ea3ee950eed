"""Defines `dot_general`, and `make_dot_general`, which brings a training recipe to code that takes such a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.matmul.contraction import Contraction, contract
from jax_blockscale.ops.matmul.prologue import after_prologue_of_either
from jax_blockscale.ops.matmul.recipe import Recipe, as_recipe, check_key
from jax_blockscale.precision import PrecisionLike


def dot_general(
    lhs: ArrayLike | QuantizedArray,
    rhs: ArrayLike | QuantizedArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    **options: Any,
) -> Any:
    """Computes `lax.dot_general` as one `matmul`. A quantized operand must be blocked along contracted axes.

    The weight is `rhs`, unless only `lhs` is quantized. `options` are `matmul`'s, with the `bias` and the `epilogue`
    in the shape of this result. That has the operands' promoted dtype by default, as in JAX.

    >>> import jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((32, 2, 1)), "mxfp4", axis=0)
    >>> dot_general(jnp.ones(32), w, (((0,), (0,)), ((), ())))
    Array([[32.],
           [32.]], dtype=float32)
    """
    if (prologue := options.pop("prologue", None)) is not None:
        rest, options["out_sharding"] = (dimension_numbers, precision, preferred_element_type), out_sharding
        return after_prologue_of_either(prologue, lhs, rhs, lambda a, b: dot_general(a, b, *rest, **options))
    a, b = arguments.plain_or_quantized(lhs, "lhs"), arguments.plain_or_quantized(rhs, "rhs")
    shapes = (jax.ShapeDtypeStruct(side.shape, jnp.float32) for side in (a, b))
    jax.eval_shape(lambda a, b: lax.dot_general(a, b, dimension_numbers), *shapes)  # for its checks
    labels = Contraction.of_dot_general(dimension_numbers, a.ndim, b.ndim)
    return contract_either_way(
        a, b, labels, preferred_element_type, precision=precision, out_sharding=out_sharding, **options
    )


def contract_either_way(
    a: Operand, b: Operand, labels: Contraction, preferred_element_type: DTypeLike | None = None, **options: Any
) -> Any:
    """Contracts two arrays with `b` as the weight, unless only `a` is quantized."""
    if preferred_element_type is not None:
        if options.get("out_dtype") is not None:
            raise ValueError("preferred_element_type and out_dtype mean the same; give one of them")
        options["out_dtype"] = preferred_element_type
    if isinstance(a, QuantizedArray) and not isinstance(b, QuantizedArray):
        return contract(b, a, labels.swapped(), **options)
    return contract(a, b, labels, **options)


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

    # Flax holds this as a static attribute, and `quantize_model` knows it by its module.
    def with_recipe(*args: Any, **options: Any) -> jax.Array:
        return dot_general(*args, recipe=recipe, key=key, **options)

    return with_recipe
