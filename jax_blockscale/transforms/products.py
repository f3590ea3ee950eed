"""These rules run JAX's products by a weight as `matmul` and `ragged_dot`, or raise `MustExpand`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array import regroup
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.fusion.graph import Equation
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.saveable import replacing
from jax_blockscale.ops.matmul.contraction import NotBlockedAlongK, contract
from jax_blockscale.ops.matmul.ragged_dot import ragged_dot
from jax_blockscale.transforms import equations
from jax_blockscale.transforms.context import Context
from jax_blockscale.transforms.weight import MustExpand, Weight, is_packed, is_weight

_NOT_ALONG_K = "its product does not contract the axes that are blocked"


def multiply(context: Context, equation: Equation, inputs: Sequence[Any], **options: Any) -> Any:
    """Runs one of `equations.PRODUCTS`, of whose operands one or both are weights. `options` are `matmul`'s."""
    aval = equation.outputs[0].aval
    for value in (*equation.inputs[:2], *equation.outputs):
        if value.aval.dtype not in checks.FLOAT_DTYPES:
            raise MustExpand(f"its product is in {value.aval.dtype}")
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        raise MustExpand("its product is left unreduced")
    if not any(map(is_packed, inputs)) and (context.formats.recipe is None or all(map(is_weight, inputs[:2]))):
        raise MustExpand("there is nothing to quantize")
    options |= {"precision": equation.params["precision"], "out_sharding": aval.sharding.spec}
    rule = _dot_general if equation.name == "dot_general" else _ragged_dot
    with replacing(equation.source):
        return rule(context, equation, inputs, options)


def _dot_general(context: Context, equation: Equation, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    lhs, rhs = _with_one_expanded(context, equation, inputs) if all(map(is_packed, inputs)) else inputs
    labels = equations.contraction_of(equation.source)
    if not is_weight(rhs) or (is_packed(lhs) and not is_packed(rhs)):
        lhs, rhs, labels = rhs, lhs, labels.swapped()
    if not is_packed(rhs) and not equations.is_matmul(labels):
        raise MustExpand("it is no matrix")
    x, w = _array(lhs), rhs.array
    try:
        return contract(x, w, labels, **options, **context.formats.options(x, w, equation.position))
    except NotBlockedAlongK:
        raise MustExpand(_NOT_ALONG_K) from None


def _with_one_expanded(context: Context, equation: Equation, inputs: Sequence[Any]) -> list[Any]:
    """Returns two packed operands, of which one is expanded if only the other is blocked along contracted axes."""
    contracted, _ = equation.params["dimension_numbers"]
    operands = list(inputs)
    fits = [{*regroup.blocked_axes(x.array)} <= {*axes} for x, axes in zip(operands, contracted, strict=True)]
    if fits.count(False) == 1:
        side = fits.index(False)
        (operands[side],) = context.plain(equation, [inputs[side]], [equation.inputs[side].aval], _NOT_ALONG_K)
    return operands


def _ragged_dot(context: Context, equation: Equation, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    x, weight, sizes = inputs
    axes = equations.ragged_axes(equation.source)
    if axes is None or not is_weight(weight):
        raise MustExpand("it is not the [E, K, N] operand of a product whose rows are grouped")
    w, view = weight.array, View.merging(weight.array.shape, [[axis] for axis in axes])
    w = arguments.as_operand(regroup.viewed(w, view), -2) if isinstance(w, QuantizedArray) else view.apply(w)
    if w is None:
        raise MustExpand(_NOT_ALONG_K)
    if not (is_packed(x) and is_packed(weight) and x.array.axis == -1):
        (x,) = context.plain(equation, [x], [equation.inputs[0].aval], _NOT_ALONG_K)
    x = _array(x)
    return ragged_dot(x, w, sizes, **options, **context.formats.options(x, w, equation.position))


def _array(value: Any) -> Operand:
    return value.array if isinstance(value, Weight) else jnp.asarray(value)
