"""Defines the derivative rules of `matmul` and `ragged_dot`.

The forward matmul, its dgrad (the gradient of x) and its wgrad (the gradient of w) are each bilinear, and the
transposes of any one are the other two. These rules are for programs that are a bare cast, since
ops/epilogue/autodiff.py differentiates an epilogue apart from its matmul.

With a recipe, the JVP is an unquantized matmul tagged with that recipe. Its transpose rule reads the tag and quantizes
the dgrad and wgrad operands.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_blockscale._compat import match_varying_axes
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.interface import MatmulKind
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.evaluate import evaluate
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core.autodiff import cotangents_of, is_perturbed
from jax_blockscale.ops.epilogue.autodiff import program_tangents
from jax_blockscale.ops.epilogue.lowering import whole_shape
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.primitive import OPERATIONS, bind_matmul
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.ops.matmul.wgrad import Weight, wgrad
from jax_blockscale.ops.quantize.api import fake_quantize
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import MeshAxesByDim

_DGRAD, _WGRAD = range(2)  # the streams from which the two gradients draw their random numbers


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def matmul_with_recipe(
    operands: MatmulOperands,
    epilogue_operands: Sequence[jax.Array],
    program: Program,
    out_mesh_axes: MeshAxesByDim,
    training: Training,
) -> Any:
    """Binds the primitive on two plain operands, quantized as the recipe says.

    The matmul quantizes an operand itself where it can, which is quicker. A sharded weight is quantized beforehand,
    so that any gather moves fewer bytes.
    """
    (x, w), implementation = jax.tree.leaves((operands.x, operands.w)), operands.options.implementation
    if (format := training.kernel_format("weights")) and not types.may_shard_matrices(w):
        operands = operands.with_options(weight_format=format)
    elif training.is_backward:  # XLA cancels the two transposes
        operands = replace(operands, w=training.quantized(w.mT, "weights", -1, implementation).mT)
    else:
        operands = replace(operands, w=training.quantized(w, "weights", -2, implementation))
    role, key = ("gradients", training.key()) if training.is_backward else ("activations", None)
    if format := training.kernel_format(role):
        operands = operands.with_input_format(format)
    else:
        operands = replace(operands, x=training.quantized(x, role, -1, implementation, key))
    return bind_matmul(operands, epilogue_operands, program, out_mesh_axes)


@functools.partial(matmul_with_recipe.defjvp, symbolic_zeros=True)
def _recipe_jvp(program: Program, out_mesh_axes: MeshAxesByDim, primals: Any, tangents: Any) -> tuple[Any, Any]:
    _check_not_quantized(program)
    operands, epilogue_operands, training = primals
    (result,) = matmul_with_recipe(operands, epilogue_operands, program, out_mesh_axes, training)
    return [result], [_tangent(operands, tangents[0], training, result)]


def _matmul_jvp(
    primals: Any, tangents: Any, *, tree: Any, program: Program, out_mesh_axes: MeshAxesByDim
) -> tuple[Any, Any]:
    _check_not_quantized(program)
    operands, training, *epilogue_operands = tree.unflatten(primals)
    results = bind_matmul(operands, epilogue_operands, program, out_mesh_axes, training)
    if program.only_casts and len(results) == 1:
        return results, [_tangent(operands, tree.unflatten(tangents)[0], training, *results)]
    unfused = functools.partial(_unfused, tree, program, out_mesh_axes)
    return results, program_tangents(unfused, primals, tangents, results)


def _unfused(tree: Any, program: Program, out_mesh_axes: MeshAxesByDim, *leaves: jax.Array) -> Any:
    """Returns the primitive's results, by way of a matmul that has no bias and only casts."""
    operands, _, *epilogue_operands = tree.unflatten(leaves)
    (y,) = bind_matmul(replace(operands, bias=None), (), Program.cast(FLOAT32), out_mesh_axes)
    if operands.bias is not None:
        y += _bias_tangent(replace(operands, options=_derivative_options(operands)), jax.typeof(y))
    after, arrays = operands.outside_kernel(program, epilogue_operands)
    return evaluate(after, y, arrays, whole_shape(y.shape, arrays))


def _check_not_quantized(program: Program) -> None:
    if program.quantizes:
        raise TypeError("out_format cannot be differentiated; leave it out, and apply fake_quantize to the result")


def _tangent(
    operands: MatmulOperands, operand_tangents: MatmulOperands, training: Training | None, result: jax.Array
) -> jax.Array:
    """Returns the tangent of `result`, as a sum of a term for each perturbed operand.

    Quantizing passes a tangent straight through.
    """
    aval, unbiased = jax.typeof(result), replace(operands, bias=None, options=_derivative_options(operands))
    if is_perturbed(operand_tangents.x) and is_perturbed(operand_tangents.w):
        unbiased = unbiased.with_options(shares_cotangent=_may_share_cotangent(operands, training))
    terms = []
    if is_perturbed(operand_tangents.x) and not isinstance(operands.x, QuantizedArray):
        terms.append(_tangent_matmul(replace(unbiased, x=operand_tangents.x), training, aval))
    if is_perturbed(operand_tangents.w) and not isinstance(operands.w, QuantizedArray):
        terms.append(
            _tangent_matmul(replace(unbiased, x=_x_as_multiplied(operands), w=operand_tangents.w), training, aval)
        )
    if is_perturbed(operand_tangents.bias):
        terms.append(_bias_tangent(replace(unbiased, bias=operand_tangents.bias), aval))
    if not terms:
        return jnp.zeros_like(result)
    return functools.reduce(jnp.add, match_varying_axes(result, *terms)[1:])


def _may_share_cotangent(operands: MatmulOperands, training: Training | None) -> bool:
    """Returns whether one kernel may quantize the cotangent for both gradients. They must see the same shard of it."""
    is_fp8 = training is not None and training.recipe == Recipe.named("fp8")
    return is_fp8 and operands.kind is MatmulKind.M_GROUPED and not types.may_be_sharded(operands)


def _derivative_options(operands: MatmulOperands) -> Any:
    options = operands.options
    return replace(options, input_format=None, weight_format=None, split_k=None, config=None, shares_cotangent=False)


def _x_as_multiplied(operands: MatmulOperands) -> Any:
    """Returns the values of x that the forward matmul multiplies, which `input_format` has rounded."""
    if (format := operands.options.input_format) is None or isinstance(operands.x, QuantizedArray):
        return operands.x
    tensor_scale = SPECS[Format(format)].activation_tensor_scale
    return fake_quantize(operands.x, format, tensor_scale=tensor_scale, implementation=operands.options.implementation)


def _bias_tangent(operands: MatmulOperands, aval: Any) -> jax.Array:
    """Returns the bias's term of the tangent, in a form whose transpose sums in float32 and in a fixed order."""
    assert operands.bias is not None
    bias = operands.bias.astype(FLOAT32)
    if operands.kind is MatmulKind.DENSE:
        return types.broadcast_as(bias, aval).astype(aval.dtype)
    # With a bfloat16 cotangent, bfloat16 ones let the kernel for plain experts sum it.
    dtype = jnp.promote_types(aval.dtype, jnp.bfloat16)
    ones = jnp.ones((1,) * (bias.ndim - 2) + (aval.shape[-2], 1), dtype)
    bias = jnp.broadcast_to(bias, (*bias.shape[:-2], operands.w.shape[-3], aval.shape[-1]))
    return _tangent_matmul(replace(operands, x=ones, w=bias[..., None, :], bias=None), None, aval)


def _tangent_matmul(operands: MatmulOperands, training: Training | None, aval: Any) -> jax.Array:
    """Returns a matmul of type `aval` that is linear in a tangent. `training` only tags it, for its transpose."""
    (result,) = bind_matmul(operands, (), Program.cast(aval.dtype), types.mesh_axes_of(aval), training)
    return types.broadcast_as(result, aval)


def _matmul_transpose(
    cotangents: Any, *leaves: Any, tree: Any, program: Program, out_mesh_axes: MeshAxesByDim
) -> list[Any]:
    """Returns the dgrad or the wgrad, whichever belongs to the operand in which the matmul is linear."""
    operands, training, *_ = tree.unflatten(leaves)
    if operands.bias is not None or not program.only_casts or len(cotangents) > 1:
        # Only `jax.linear_transpose` comes here, since the tangent of a program is computed outside its kernel.
        return cotangents_of(functools.partial(_unfused, tree, program, out_mesh_axes), leaves, cotangents)
    if type(cotangent := cotangents[0]) is ad.Zero:
        return [None] * len(leaves)
    if ad.is_undefined_primal(operands.x):
        linear, narrowed = operands.x, _narrowed(cotangent, operands.x.aval.dtype, operands)
        gradient = _dgrad(replace(operands, x=narrowed), training, linear.aval)
    else:
        linear, aval = operands.w, operands.w.aval
        weight = Weight(aval.shape, aval.dtype, types.mesh_axes_of(aval))
        training = training and training.with_stream(_WGRAD)
        narrowed = _narrowed(cotangent, operands.x.dtype, operands)
        gradient = types.sharded_as(wgrad(replace(operands, w=None), narrowed, training, weight=weight), aval)
    return [gradient if leaf is linear else None for leaf in leaves]


def _narrowed(cotangent: jax.Array, dtype: np.dtype, operands: MatmulOperands) -> jax.Array:
    """Casts a cotangent to bfloat16 for a bfloat16 layer, whose `out_dtype` may be wider."""
    return cotangent.astype(dtype) if dtype == jnp.bfloat16 and not operands.options.is_highest else cotangent


def _dgrad(operands: MatmulOperands, training: Training | None, aval: Any) -> jax.Array:
    """Returns the gradient of an x of type `aval`. `operands` hold the cotangent as x, and the forward weight as w."""
    training = training and replace(training.with_stream(_DGRAD), is_backward=True)
    return _summed_to(operands.with_transposed_w(), training, aval)


def _summed_to(operands: MatmulOperands, training: Training | None, aval: Any) -> jax.Array:
    """Returns the matmul, summed over the batch axes along which an operand of type `aval` was broadcast."""
    axes = [axis for axis, size in enumerate(operands.shape) if size != aval.shape[axis]]
    program = Program.cast(FLOAT32 if axes else aval.dtype)
    if training is None:
        (result,) = bind_matmul(operands.with_quantized_as_constant(), (), program, types.mesh_axes_of(aval))
    else:
        (result,) = matmul_with_recipe(operands, (), program, types.mesh_axes_of(aval), training)
    return types.sharded_as(result.sum(axes, keepdims=True).astype(aval.dtype) if axes else result, aval)


def _wgrad_jvp(primals: Any, tangents: Any, *, tree: Any, weight: Weight) -> tuple[Any, Any]:
    (operands, cotangent, training), (operand_tangents, cotangent_tangent, _) = (
        tree.unflatten(primals),
        tree.unflatten(tangents),
    )
    result, terms = wgrad(operands, cotangent, training, weight=weight), []
    if is_perturbed(operand_tangents.x) and not isinstance(operands.x, QuantizedArray):
        terms.append(wgrad(replace(operands, x=operand_tangents.x), cotangent, None, weight=weight))
    if is_perturbed(cotangent_tangent):
        terms.append(wgrad(operands, cotangent_tangent, None, weight=weight))
    terms = [types.broadcast_as(term, jax.typeof(result)) for term in terms]
    return [result], [functools.reduce(jnp.add, terms, jnp.zeros_like(result))]


def _wgrad_transpose(cotangents: Any, *leaves: Any, tree: Any, weight: Weight) -> list[Any]:
    (operands, other, _), (w,) = tree.unflatten(leaves), cotangents
    if type(w) is ad.Zero:
        return [None] * len(leaves)
    if ad.is_undefined_primal(operands.x):
        linear, gradient = operands.x, _dgrad(replace(operands, x=other, w=w), None, operands.x.aval)
    else:
        linear, gradient = other, _summed_to(replace(operands, w=w), None, other.aval)
    return [gradient if leaf is linear else None for leaf in leaves]


for _operation in OPERATIONS.values():
    ad.primitive_jvps[_operation.primitive] = _matmul_jvp
    ad.primitive_transposes[_operation.primitive] = _matmul_transpose
ad.primitive_jvps[wgrad.primitive] = _wgrad_jvp
ad.primitive_transposes[wgrad.primitive] = _wgrad_transpose
