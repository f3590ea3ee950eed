"""This module has the two linear primitives of attention's derivative, each of which is the other's transpose.

`attention_tangent` maps some operands' tangents to the result's, and `attention_backward` maps the result's cotangent
to their gradients. Both pass straight through `compute="fp8"`. The reference defines them, and their own derivatives.
It needs only the operands, so the forward pass's output, which is there for a backward kernel, has no part in those.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.ops.attention.batching import mapped_shape, with_one_batch_axis
from jax_blockscale.ops.attention.primitive import attention
from jax_blockscale.ops.core.autodiff import jvp_of_perturbed
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.precision import Precision
from jax_blockscale.problems.attention import (
    AttentionBackward,
    AttentionOperands,
    AttentionOptions,
    AttentionOutput,
    key_count,
)
from jax_blockscale.reference.attention import attend as reference

Arrays = dict[str, jax.Array]  # operands, their tangents or their gradients, by the operands' names


def _reference(operands: AttentionOperands, options: AttentionOptions, moving: Arrays) -> jax.Array:
    """Returns the unquantized reference's result, with `moving` in the place of some operands."""
    operands = operands._replace(**moving)
    is_float32 = operands.query.dtype == jnp.float32 and options.precision is not Precision.BFLOAT16
    precision = lax.Precision.HIGHEST if is_float32 or options.precision is Precision.HIGHEST else lax.Precision.DEFAULT
    out = reference.differentiable(with_one_batch_axis(operands), dataclasses.replace(options, is_fp8=False), precision)
    return out.reshape(*mapped_shape(operands), *operands.query.shape[-4:-1], options.value_size)


def _in_full(operands: AttentionOperands, names: Sequence[str], mapped: tuple[int, ...]) -> Arrays:
    """Returns the named operands broadcast over `vmap`'s axes, since each entry has a gradient of its own."""
    return {name: _broadcast(getattr(operands, name), mapped) for name in names}


def _broadcast(x: jax.Array, mapped: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(x, mapped + x.shape[len(mapped) :])


def _full_type(x: Any, mapped: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(mapped + x.shape[len(mapped) :], x.dtype)


def _tangent_type(
    operands: AttentionOperands, output: AttentionOutput, tangents: Arrays, options: AttentionOptions
) -> jax.ShapeDtypeStruct:
    return _full_type(output.out, mapped_shape(operands, output, tangents))


def _reference_tangent(
    operands: AttentionOperands,
    output: AttentionOutput,
    tangents: Arrays,
    options: AttentionOptions,
    site: Site | None = None,
) -> jax.Array:
    primals = {name: jnp.broadcast_arrays(getattr(operands, name), x)[0] for name, x in tangents.items()}
    tangents = {name: jnp.broadcast_to(x, primals[name].shape) for name, x in tangents.items()}
    _, tangent = jax.jvp(functools.partial(_reference, operands, options), (primals,), (tangents,))
    return _broadcast(tangent, mapped_shape(operands, output, tangents))


def _gradient_types(
    operands: AttentionOperands, *others: Any, options: AttentionOptions, wanted: tuple[str, ...]
) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: _full_type(getattr(operands, name), mapped_shape(operands, *others)) for name in wanted}


def _reference_gradients(
    operands: AttentionOperands,
    output: AttentionOutput,
    cotangent: jax.Array,
    options: AttentionOptions,
    wanted: tuple[str, ...],
) -> Arrays:
    # A cotangent that is not finite would reach hidden values, so its query, which cannot, is made NaN in its place.
    is_finite = jnp.isfinite(cotangent)
    poison = jnp.where(is_finite.all(axis=-1, keepdims=True), 0, jnp.nan).astype(operands.query.dtype)
    operands = operands._replace(query=operands.query + poison)
    cotangent = jnp.where(is_finite, cotangent, 0)
    moving = _in_full(operands, wanted, mapped_shape(operands, output, cotangent))
    out, pull_back = jax.vjp(functools.partial(_reference, operands, options), moving)
    gradients: Arrays = pull_back(jnp.broadcast_to(cotangent, out.shape))[0]
    return gradients


def _implement_backward(
    operands: AttentionOperands,
    output: AttentionOutput,
    cotangent: jax.Array,
    options: AttentionOptions,
    wanted: tuple[str, ...],
    site: Site,
) -> Arrays:
    """Lowers the gradients to a back end's kernel or to the reference, and reports which it chose."""
    mapped = mapped_shape(operands, output, cotangent)
    moving = _in_full(operands, wanted, mapped)
    folded = with_one_batch_axis(operands._replace(**moving))
    saved, own_cotangent = jax.tree.map(
        lambda x: lax.collapse(_broadcast(x, mapped), 0, len(mapped) + 1), (output, cotangent)
    )
    problem = AttentionBackward(folded, dataclasses.replace(options, is_fp8=False), own_cotangent, wanted)

    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if not folded.query.size or not key_count(folded, options):
        backend, reason = None, "an operand is empty"
    kernel = None if backend is None else backend.plan_attention_backward(problem)
    if isinstance(kernel, Unsupported):
        reason, kernel = kernel.reason, None

    config = {name: describe(getattr(folded, name)) for name in ("query", "key", "value")}
    config["gradients"] = ",".join(wanted)
    if backend is None or kernel is None:
        config |= {"reason": reason} if reason else {}
        site.report(KernelReport("attention_backward", registry.REFERENCE, (), config))
        return _reference_gradients(operands, output, cotangent, options, wanted)
    site.report(KernelReport("attention_backward", backend.name, (), {**config, **kernel.config}))
    # The probabilities that a kernel computes again must be those that the output came from.
    gradients = kernel(attention(*folded, options=problem.options) if options.is_fp8 else saved)
    return {name: _summed_to(x.reshape(*mapped, -1, *x.shape[1:]), moving[name]) for name, x in gradients.items()}


def _jvp(
    definition: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **params: Any
) -> tuple[list[Any], list[Any]]:
    """Differentiates a primitive as its `definition` in plain JAX."""

    def of_leaves(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(definition(*tree.unflatten(leaves), **params))

    leaves = tuple(SymbolicZero(x.aval) if isinstance(x, ad.Zero) else x for x in tangents)  # a `Zero` is no leaf
    return jvp_of_perturbed(of_leaves, tuple(primals), leaves)


def _transpose_tangent(cotangents: Sequence[Any], *leaves: Any, tree: Any, options: AttentionOptions) -> list[Any]:
    operands, output, tangents = tree.unflatten(leaves)
    wanted = tuple(name for name in operands._fields if ad.is_undefined_primal(tangents.get(name)))
    gradients = attention_backward(operands, output, ad.instantiate_zeros(*cotangents), options=options, wanted=wanted)
    own = [_summed_to(gradients[name], x.aval) if name in wanted else None for name, x in sorted(tangents.items())]
    return [None] * (len(leaves) - len(own)) + own


def _transpose_backward(
    cotangents: Sequence[Any], *leaves: Any, tree: Any, options: AttentionOptions, wanted: tuple[str, ...]
) -> list[Any]:
    operands, output, cotangent = tree.unflatten(leaves)
    tangents = dict(zip(sorted(wanted), map(ad.instantiate_zeros, cotangents), strict=True))
    tangent = attention_tangent(operands, output, tangents, options=options)
    return [None] * (len(leaves) - 1) + [_summed_to(tangent, cotangent.aval)]


def _summed_to(x: jax.Array, aval: Any) -> jax.Array:
    """Sums `x` over the axes along which an array of the type `aval` was broadcast to its shape."""
    axes = [axis for axis, size in enumerate(aval.shape) if size != x.shape[axis]]
    return x.sum(axes, keepdims=True) if axes else x


# Both take the operands and the forward pass's output, and then the tangents or the cotangent.
attention_tangent = Operation("attention_tangent", _tangent_type, _reference_tangent)
attention_backward = Operation("attention_backward", _gradient_types, _implement_backward)

ad.primitive_jvps[attention_tangent.primitive] = functools.partial(_jvp, _reference_tangent)
ad.primitive_jvps[attention_backward.primitive] = functools.partial(_jvp, _reference_gradients)
ad.primitive_transposes[attention_tangent.primitive] = _transpose_tangent
ad.primitive_transposes[attention_backward.primitive] = _transpose_backward
