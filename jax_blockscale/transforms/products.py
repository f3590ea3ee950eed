"""These rules run JAX's products by a weight as `matmul` and `ragged_dot`, or raise `MustExpand`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale import checks
from jax_blockscale.array import regroup
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.formats import Format
from jax_blockscale.fusion.graph import Equation
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.matmul.contraction import NotBlockedAlongK, contract
from jax_blockscale.ops.matmul.ragged_dot import ragged_dot
from jax_blockscale.ops.matmul.recipe import Recipe
from jax_blockscale.transforms import equations
from jax_blockscale.transforms.weight import MustExpand, Weight, is_packed, is_weight


class Formats(NamedTuple):
    """`Formats` holds `intercept`'s options: the format of packed weights' activations, and plain weights' recipe."""

    input_format: Format | None = None
    recipe: Recipe | None = None

    def options(self, x: Operand, w: Operand, stream: int) -> dict[str, Any]:
        """Returns the options of `matmul` for these operands. `stream` tells apart the products of one jaxpr."""
        if isinstance(w, QuantizedArray):
            return {} if isinstance(x, QuantizedArray) else {"input_format": self.input_format}
        assert self.recipe is not None
        assert not isinstance(x, QuantizedArray)
        return {"recipe": self.recipe, "key": _key_from(x, stream) if self.recipe.stochastic_gradients else None}


def multiply(equation: Equation, inputs: Sequence[Any], formats: Formats, **options: Any) -> Any:
    """Runs one of `equations.PRODUCTS`, of whose operands one or both are weights. `options` are `matmul`'s."""
    aval = equation.outputs[0].aval
    for value in (*equation.inputs[:2], *equation.outputs):
        if value.aval.dtype not in checks.FLOAT_DTYPES:
            raise MustExpand(f"its product is in {value.aval.dtype}")
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        raise MustExpand("its product is left unreduced")
    if not any(map(is_packed, inputs)) and (formats.recipe is None or all(map(is_weight, inputs[:2]))):
        raise MustExpand("there is nothing to quantize")
    options |= {"precision": equation.params["precision"], "out_sharding": aval.sharding.spec}
    rule = _dot_general if equation.name == "dot_general" else _ragged_dot
    return rule(equation, inputs, formats, options)


def _dot_general(equation: Equation, inputs: Sequence[Any], formats: Formats, options: dict[str, Any]) -> Any:
    lhs, rhs = inputs
    labels = equations.contraction_of(equation.source)
    if not is_weight(rhs) or (is_packed(lhs) and not is_packed(rhs)):
        lhs, rhs, labels = rhs, lhs, labels.swapped()
    if not is_packed(rhs) and not equations.is_matmul(labels):
        raise MustExpand("it is no matrix")
    x, w = _array(lhs), rhs.array
    try:
        return contract(x, w, labels, **options, **formats.options(x, w, equation.position))
    except NotBlockedAlongK:
        raise MustExpand("its product does not contract the axes that are blocked") from None


def _ragged_dot(equation: Equation, inputs: Sequence[Any], formats: Formats, options: dict[str, Any]) -> Any:
    x, weight, sizes = inputs
    axes = equations.ragged_axes(equation.source)
    if axes is None or is_packed(x) or not is_weight(weight):
        raise MustExpand("it is not the [E, K, N] operand of a product whose rows are grouped")
    x, w, view = _array(x), weight.array, View.merging(weight.array.shape, [[axis] for axis in axes])
    w = arguments.as_operand(regroup.viewed(w, view), -2) if isinstance(w, QuantizedArray) else view.apply(w)
    if w is None:
        raise MustExpand("its product does not contract the axis that is blocked")
    return ragged_dot(x, w, sizes, **options, **formats.options(x, w, equation.position))


def _array(value: Any) -> Operand:
    return value.array if isinstance(value, Weight) else jnp.asarray(value)


def _key_from(x: jax.Array, stream: int) -> jax.Array:
    """Returns a key for stochastic rounding that differs by step and by layer, as the bits of the activations do.

    An unchanged model has no key to give, and one for the whole model would repeat in each iteration of its loops.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return jax.random.wrap_key_data(jnp.stack([jnp.uint32(stream), bits.sum(dtype=jnp.uint32)]), impl="threefry2x32")
