"""This module holds what the NNX and Linen layers share. A *kernel* here is Flax's word for a weight matrix."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array import trees
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format, as_activation_format, as_format
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.matmul.recipe import Recipe, as_recipe
from jax_blockscale.ops.quantize.api import quantize
from jax_blockscale.ops.quantize.prepare import prepare

Promote = Callable[[tuple[Any, ...]], Any]  # a layer's `promote_dtype`, with its `dtype` bound

ROUNDING = "rounding"  # the stream of random keys for recipes that round stochastically
NO_DOT_GENERAL = "this layer multiplies by matmul, and takes no dot_general; give it a recipe instead"


class Formats(NamedTuple):
    """`Formats` holds a layer's quantization options: `format` and `input_format` to serve, or `recipe` to train."""

    format: Format | None
    input_format: Format | None
    recipe: Recipe | None

    @classmethod
    def checked(cls, format: Any, input_format: Any, recipe: Any) -> "Formats":
        if recipe is not None and (format is not None or input_format is not None):
            raise ValueError("recipe trains plain weights and chooses every format; leave format and input_format out")
        return cls(
            None if format is None else as_format(format),
            None if input_format is None else as_activation_format(input_format, "input_format"),
            None if recipe is None else as_recipe(recipe),
        )


def needs_key(recipe: Recipe | None) -> bool:
    return recipe is not None and recipe.stochastic_gradients


def stored(
    kernel: Operand, format: Format | None, input_format: Format | None, scale_rule: str | None = None
) -> Operand:
    """Returns a `[..., K, N]` kernel as a layer holds it: prepared if it is or is to be quantized, else unchanged."""
    if not isinstance(kernel, QuantizedArray):
        if format is None:
            return kernel
        kernel = quantize(kernel, format, axis=-2, scale_rule=scale_rule)
    if format not in (None, kernel.format):
        raise ValueError(f"format={format} would round a kernel that is {kernel.format} already; leave it out")
    arguments.operand(kernel, "kernel", contracted=-2)
    return prepare(kernel, input_format=input_format)


def promoted(
    promote: Promote, x: jax.Array, weights: Sequence[Any], is_frozen: Sequence[bool], only_casts: bool
) -> tuple[Any, ...]:
    """Applies Flax's dtype promotion, and returns the result's dtype, `x` and the weights.

    A quantized weight counts as its `dtype`, and is returned unchanged. So is what stands in for a frozen one under
    `intercept`. `only_casts` says that `promote` is known to do nothing to `x` but cast it.
    """
    by_weight = zip(weights, is_frozen, strict=True)
    is_kept = [isinstance(w, QuantizedArray) or (frozen and trees.may_stand_in(w)) for w, frozen in by_weight]
    scalars = (jnp.zeros((), w.dtype) if keeps else w for w, keeps in zip(weights, is_kept, strict=True))
    cast, *others = promote((x, *scalars))
    # Widening a bfloat16 input adds no precision, and would rule out the fastest matmul kernels.
    keeps_input = only_casts and any(is_kept) and x.dtype == jnp.bfloat16 and cast.dtype == jnp.float32
    kept = (w if keeps else other for w, other, keeps in zip(weights, others, is_kept, strict=True))
    return cast.dtype, x if keeps_input else cast, *kept


def check_only_casts(promote: Promote, is_kernel: Sequence[bool]) -> None:
    """Raises `ValueError` if `promote` does more than cast a kernel. `is_kernel` describes each array that it takes.

    A quantized kernel does not go through `promote`, so any other effect on it would be lost.
    """
    jaxpr = jax.make_jaxpr(promote)((jax.ShapeDtypeStruct((1, 1), jnp.float32),) * len(is_kernel)).jaxpr
    for kernel, result in itertools.compress(zip(jaxpr.invars, jaxpr.outvars, strict=False), is_kernel):
        casts = [kernel]
        for equation in jaxpr.eqns:
            is_cast = equation.primitive is jax.lax.convert_element_type_p and equation.invars[0] in casts
            if is_cast and equation.params["new_dtype"] in checks.FLOAT_DTYPES:
                casts += equation.outvars
        if result not in casts:
            raise ValueError("promote_dtype does more than cast the kernel, which it cannot do to a quantized one")


def composed(first: Epilogue | None, second: Epilogue | None) -> Epilogue | None:
    """Returns the epilogue that applies `first` and then `second`. Either may be None."""
    check_callable(first)
    check_callable(second)
    return first or second if first is None or second is None else lambda y: second(first(y))


def giving(weight: Operand | None) -> Callable[..., Any]:
    """Returns a Flax initializer that ignores its arguments and gives `weight`."""
    return lambda *_: weight
