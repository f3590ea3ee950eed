"""Derivatives of the products.

A product, its input gradient and its weight gradient are each bilinear, and the transposes of any one are the other
two. Only products that end in a cast come here: epilogue.py takes an epilogue off first.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.autodiff import is_moving
from jax_blockscale.ops.matmul.operands import Call
from jax_blockscale.ops.matmul.operands_m_grouped import RaggedCall
from jax_blockscale.ops.matmul.primitive import OPERATIONS, product
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.matmul.wgrad import Weight, weight_gradient
from jax_blockscale.ops.quantize.api import fake_quantize
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Cuts

_INPUT_GRADIENT, _WEIGHT_GRADIENT = range(2)  # each draws its own random numbers


def differentiable_product(
    call: Call, training: Training | None, operands: Sequence[jax.Array], program: Program, cuts: Cuts
) -> Any:
    if training is not None:
        return _trained(program, cuts, call, training, operands)
    call = replace(call, x=arguments.as_constant(call.x), w=arguments.as_constant(call.w))
    return product(call, operands, program, cuts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _trained(program: Program, cuts: Cuts, call: Call, training: Training, operands: Sequence[jax.Array]) -> Any:
    (x, w), options, recipe = jax.tree.leaves((call.x, call.w)), call.options, training.recipe
    if training.is_backward:  # XLA cancels the two transposes
        w = training.quantized(w.mT, "weights", -1, options.implementation).mT
    else:
        w = training.quantized(w, "weights", -2, options.implementation)
    role, key = ("gradients", training.key()) if training.is_backward else ("activations", None)
    if key is None and recipe.scale_rule is None:  # the kernel's own pass over x is quicker
        call = replace(call, w=w, options=replace(options, input_format=getattr(recipe, role)))
    else:
        call = replace(call, x=training.quantized(x, role, -1, options.implementation, key), w=w)
    return product(call, operands, program, cuts)


@functools.partial(_trained.defjvp, symbolic_zeros=True)
def _trained_jvp(program: Program, cuts: Cuts, primals: Any, tangents: Any) -> tuple[Any, Any]:
    _check_only_casts(program)
    (call, training, _), (result,) = primals, _trained(program, cuts, *primals)
    return [result], [_tangent(call, tangents[0], training, result)]


def _product_jvp(primals: Any, tangents: Any, *, tree: Any, program: Program, cuts: Cuts) -> tuple[Any, Any]:
    _check_only_casts(program)
    call, training = tree.unflatten(primals)
    (result,) = product(call, (), program, cuts, training)
    return [result], [_tangent(call, tree.unflatten(tangents)[0], training, result)]


def _check_only_casts(program: Program) -> None:
    if not program.only_casts:
        raise TypeError("out_format cannot be differentiated; leave it out, and apply fake_quantize to the result")


def _tangent(call: Call, moved: Call, training: Training | None, result: jax.Array) -> jax.Array:
    """Quantizing passes it straight through."""
    aval, bare = jax.typeof(result), replace(call, bias=None, options=_for_derivative(call))
    terms = []
    if is_moving(moved.x) and not isinstance(call.x, QuantizedArray):
        terms.append(_plain_product(replace(bare, x=moved.x), training, aval))
    if is_moving(moved.w) and not isinstance(call.w, QuantizedArray):
        terms.append(_plain_product(replace(bare, x=_as_multiplied(call), w=moved.w), training, aval))
    if is_moving(moved.bias):
        terms.append(_bias_tangent(replace(bare, bias=moved.bias), aval))
    # Zeros give it the result's type, where a term lacks some of its axes. XLA drops them.
    return functools.reduce(jnp.add, terms, jnp.zeros_like(result))


def _for_derivative(call: Call) -> Any:
    return replace(call.options, input_format=None, split_k=None, config=None)


def _as_multiplied(call: Call) -> Any:
    if (format := call.options.input_format) is None or isinstance(call.x, QuantizedArray):
        return call.x
    tensor_scale = SPECS[Format(format)].activation_tensor_scale
    return fake_quantize(call.x, format, tensor_scale=tensor_scale, implementation=call.options.implementation)


def _bias_tangent(call: Call, aval: Any) -> jax.Array:
    """Its transpose sums in float32, and in a fixed order."""
    assert call.bias is not None
    bias = call.bias.astype(FLOAT32)
    if not isinstance(call, RaggedCall):
        return types.broadcast_as(bias, aval).astype(aval.dtype)
    ones = jnp.ones((1,) * (bias.ndim - 2) + (aval.shape[-2], 1), FLOAT32)
    bias = jnp.broadcast_to(bias, (*bias.shape[:-2], call.w.shape[-3], aval.shape[-1]))
    return _plain_product(replace(call, x=ones, w=bias[..., None, :], bias=None), None, aval)


def _plain_product(call: Call, training: Training | None, aval: Any) -> jax.Array:
    (result,) = product(call, (), Program.cast(aval.dtype), types.cuts_of(aval), training)
    return types.broadcast_as(result, aval)


def _product_transpose(cotangents: Any, *leaves: Any, tree: Any, program: Program, cuts: Cuts) -> list[Any]:
    (call, training), (cotangent,) = tree.unflatten(leaves), cotangents
    if type(cotangent) is ad.Zero:
        return [None] * len(leaves)
    if ad.is_undefined_primal(call.x):
        linear, narrowed = call.x, _narrowed(cotangent, call.x.aval.dtype, call)
        gradient = _input_gradient(replace(call, x=narrowed), training, linear.aval)
    else:
        linear, aval = call.w, call.w.aval
        weight = Weight(aval.shape, aval.dtype, types.cuts_of(aval))
        training = training and training.with_stream(_WEIGHT_GRADIENT)
        narrowed = _narrowed(cotangent, call.x.dtype, call)
        gradient = types.sharded_as(weight_gradient(replace(call, w=None), narrowed, training, weight=weight), aval)
    return [gradient if leaf is linear else None for leaf in leaves]


def _narrowed(cotangent: jax.Array, dtype: np.dtype, call: Call) -> jax.Array:
    """An epilogue's float32 cotangent goes back through a bfloat16 layer in bfloat16."""
    return cotangent.astype(dtype) if dtype == jnp.bfloat16 and not call.options.is_highest else cotangent


def _input_gradient(call: Call, training: Training | None, aval: Any) -> jax.Array:
    """`call.x @ call.w.mT`."""
    training = training and replace(training.with_stream(_INPUT_GRADIENT), is_backward=True)
    return _summed_to(replace(call, w=call.w.mT), training, aval)


def _summed_to(call: Call, training: Training | None, aval: Any) -> jax.Array:
    """The product, summed over the batch axes along which an operand of type `aval` was broadcast."""
    axes = [axis for axis, size in enumerate(call.shape) if size != aval.shape[axis]]
    program = Program.cast(FLOAT32 if axes else aval.dtype)
    (result,) = differentiable_product(call, training, (), program, types.cuts_of(aval))
    return types.sharded_as(result.sum(axes, keepdims=True).astype(aval.dtype) if axes else result, aval)


def _weight_gradient_jvp(primals: Any, tangents: Any, *, tree: Any, weight: Weight) -> tuple[Any, Any]:
    (call, cotangent, training), (moved, moved_cotangent, _) = tree.unflatten(primals), tree.unflatten(tangents)
    result, terms = weight_gradient(call, cotangent, training, weight=weight), []
    if is_moving(moved.x) and not isinstance(call.x, QuantizedArray):
        terms.append(weight_gradient(replace(call, x=moved.x), cotangent, None, weight=weight))
    if is_moving(moved_cotangent):
        terms.append(weight_gradient(call, moved_cotangent, None, weight=weight))
    terms = [types.broadcast_as(term, jax.typeof(result)) for term in terms]
    return [result], [functools.reduce(jnp.add, terms, jnp.zeros_like(result))]


def _weight_gradient_transpose(cotangents: Any, *leaves: Any, tree: Any, weight: Weight) -> list[Any]:
    (call, other, _), (w,) = tree.unflatten(leaves), cotangents
    if type(w) is ad.Zero:
        return [None] * len(leaves)
    if ad.is_undefined_primal(call.x):
        linear, gradient = call.x, _input_gradient(replace(call, x=other, w=w), None, call.x.aval)
    else:
        linear, gradient = other, _summed_to(replace(call, w=w), None, other.aval)
    return [gradient if leaf is linear else None for leaf in leaves]


for _operation in OPERATIONS.values():
    ad.primitive_jvps[_operation.primitive] = _product_jvp
    ad.primitive_transposes[_operation.primitive] = _product_transpose
ad.primitive_jvps[weight_gradient.primitive] = _weight_gradient_jvp
ad.primitive_transposes[weight_gradient.primitive] = _weight_gradient_transpose
