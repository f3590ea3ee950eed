"""This module holds what the NNX and Linen layers share. A *kernel* here is Flax's word for a weight matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format, as_format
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
            None if input_format is None else as_format(input_format, "input_format"),
            None if recipe is None else as_recipe(recipe),
        )


def needs_key(recipe: Recipe | None) -> bool:
    return recipe is not None and recipe.stochastic_gradients


def stored(kernel: Operand, format: Format | None, input_format: Format | None) -> Operand:
    """Returns a `[..., K, N]` kernel as a layer holds it: prepared if it is or is to be quantized, else unchanged."""
    if not isinstance(kernel, QuantizedArray):
        return kernel if format is None else stored(quantize(kernel, format, axis=-2), format, input_format)
    if format not in (None, kernel.format):
        raise ValueError(f"format={format} would round a kernel that is {kernel.format} already; leave it out")
    arguments.operand(kernel, "kernel", contracted=-2)
    return prepare(kernel, input_format=input_format)


def promoted(promote: Promote, x: jax.Array, *weights: Operand | None, only_casts: bool) -> tuple[Any, ...]:
    """Applies Flax's dtype promotion, and returns the result's dtype, `x` and the weights.

    A quantized weight counts as its `dtype`, and is returned unchanged. `only_casts` says that `promote` is known to do
    nothing to `x` but cast it.
    """
    is_quantized = [isinstance(weight, QuantizedArray) for weight in weights]
    stand_ins = (jnp.zeros((), w.dtype) if isinstance(w, QuantizedArray) else w for w in weights)
    cast, *others = promote((x, *stand_ins))
    # Widening a bfloat16 input adds no precision, and would rule out the fastest matmul kernels.
    keeps_input = only_casts and any(is_quantized) and x.dtype == jnp.bfloat16 and cast.dtype == jnp.float32
    kept = (w if is_kept else other for w, other, is_kept in zip(weights, others, is_quantized, strict=True))
    return cast.dtype, x if keeps_input else cast, *kept


def check_only_casts(promote: Promote, kernels: int) -> None:
    """Raises `ValueError` if `promote` does more than cast the layer's `kernels` kernels.

    A quantized kernel does not go through `promote`, so any other effect on it would be lost.
    """
    arrays = (jax.ShapeDtypeStruct((1, 1), jnp.float32),) * (1 + 2 * kernels)  # the input, the kernels and the biases
    jaxpr = jax.make_jaxpr(promote)(arrays).jaxpr
    for kernel, result in zip(jaxpr.invars[1 : 1 + kernels], jaxpr.outvars[1:], strict=False):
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
