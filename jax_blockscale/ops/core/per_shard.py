"""Runs any function on each device's shards, like a `shard_map` that takes its specs from the operands' shardings.

The function is a parameter of one primitive, whose batching, JVP and transpose rules bind that primitive again. So
derivatives stay on their shards too. If all mesh axes are explicit, the JVP is that of a real `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jax.sharding import AxisType

from jax_blockscale.array.quantized import Operand
from jax_blockscale.ops.core.autodiff import with_replaced
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes, by_name, mesh_axes_of_spec
from jax_blockscale.sharding.shards import Shards

Leaves = Sequence[jax.Array]


def per_shard(function: Callable[..., Any], operands: tuple[Any, ...], results: Any, axes: Axes) -> Any:
    """Calls `function(shards, *operands)` on each shard, and sums each result over the mesh axes that do not shard it.

    `function` is traced while compiling, so it must close over no tracer. What it returns is cast to the dtypes of
    `results`, which give the types of the whole results.
    """
    leaves, tree = jax.tree.flatten(operands)
    result_types, result_tree = jax.tree.flatten(results)

    def on_leaves(shards: Shards, *leaves: jax.Array) -> Leaves:
        return jax.tree.leaves(function(shards, *jax.tree.unflatten(tree, leaves)))

    local = _Local(on_leaves, _plain(result_types), axes)
    is_direct = not types.may_be_sharded(leaves)
    return jax.tree.unflatten(
        result_tree, local.cast(Shards(), *leaves) if is_direct else _per_shard(*leaves, local=local)
    )


@dataclasses.dataclass(frozen=True)
class _Local:
    """A `_Local` is the primitive's parameter: a function of one shard's leaves, the results' types, and their axes."""

    function: Callable[..., Leaves]
    results: tuple[jax.ShapeDtypeStruct, ...]
    axes: Axes

    def cast(self, shards: Shards, *leaves: jax.Array) -> Leaves:
        return [x.astype(type.dtype) for x, type in zip(self.function(shards, *leaves), self.results, strict=True)]


def per_shard_with_quantized(local: _Local, operands: Sequence[Operand], call: Callable[..., Leaves]) -> Leaves:
    """Binds the primitive again, with quantized arrays in the place of some plain operands, as `intercept` does.

    `call(function, *shards)` must run the traced function, which takes plain arrays, on the operands' shards.
    """
    leaves, tree = jax.tree.flatten(list(operands))

    def function(shards: Shards, *leaves: jax.Array) -> Leaves:
        return call(functools.partial(local.function, shards), *jax.tree.unflatten(tree, leaves))

    rebound = _Local(function, local.results, local.axes.with_operands(operands))
    results: Leaves = _per_shard(*leaves, local=rebound)
    return results


def jaxpr_of_whole(local: _Local, avals: Sequence[Any]) -> Any:
    """Traces the function of a bound primitive on one shard that is the whole."""
    return jax.make_jaxpr(functools.partial(local.cast, Shards()))(*_plain(avals))


def _plain(avals: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)


def _implement(*leaves: jax.Array, local: _Local, site: Site) -> Leaves:
    # While lowering, operands still vary over a caller's manual axes, but any operation's result does not. Transposing
    # needs the two to agree.
    plain = (x[None].squeeze(0) if types.varying_axes(x) else x for x in leaves)
    return _summed(site.shards, local, *plain)


def _summed(shards: Shards, local: _Local, *leaves: jax.Array) -> Leaves:
    """Returns one shard's results, each summed over the mesh axes that do not shard it."""
    results = []
    for partial, names, type in zip(local.function(shards, *leaves), local.axes.results, local.results, strict=True):
        over = tuple(axis for axis in shards.used if axis not in shards.axes(*names))
        results.append(
            (shards.reduce(partial.astype(jnp.float32), names, over) if over else partial).astype(type.dtype)
        )
    return results


def _batch(leaves: Leaves, dims: Sequence[int | None], *, tree: Any, local: _Local) -> tuple[Leaves, list[int]]:
    axes, name = local.axes, f"mapped{len(local.axes.max_shards)}"
    size = next(leaf.shape[dim] for leaf, dim in zip(leaves, dims, strict=True) if dim is not None)

    def mapped(shards: Shards, *leaves: jax.Array) -> Leaves:
        in_axes = tuple(None if dim is None else 0 for dim in dims)
        return jax.vmap(functools.partial(local.function, shards), in_axes)(*leaves)

    axes = dataclasses.replace(
        axes,
        operands=tuple(
            names if dim is None else (name, *names) for names, dim in zip(axes.operands, dims, strict=True)
        ),
        results=tuple((name, *names) for names in axes.results),
        max_shards=((name, size or 1), *axes.max_shards),
    )
    results = tuple(jax.ShapeDtypeStruct((size, *type.shape), type.dtype) for type in local.results)
    leaves = [leaf if dim is None else jnp.moveaxis(leaf, dim, 0) for leaf, dim in zip(leaves, dims, strict=True)]
    return _per_shard(*leaves, local=_Local(mapped, results, axes)), [0] * len(results)


def _jvp(primals: Leaves, tangents: Leaves, *, tree: Any, local: _Local) -> tuple[Leaves, Leaves]:
    """Differentiates the function on each shard. Every result must be floating-point.

    The shapes of a shard's residuals depend on the sharding, which XLA chooses later on automatic axes. So there the
    tangent keeps only the operands, and computes the function again.
    """
    count, perturbed = len(primals), [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    # JAX cannot lower the residuals of a `shard_map` within another, so a manual axis rules this out too.
    if {*types.mesh_of([*map(jax.typeof, primals)]).axis_types} == {AxisType.Explicit}:
        return _jvp_in_shard_map(primals, tangents, perturbed, local)

    def tangent(shards: Shards, *leaves: jax.Array) -> Leaves:
        def of_perturbed(*values: jax.Array) -> Leaves:
            return local.function(shards, *with_replaced(leaves[:count], perturbed, values))

        return jax.jvp(of_perturbed, tuple(leaves[i] for i in perturbed), leaves[count:])[1]

    axes = dataclasses.replace(
        local.axes, operands=(*local.axes.operands, *(local.axes.operands[i] for i in perturbed))
    )
    results = _per_shard(*primals, local=local)
    result_tangents = _per_shard(
        *primals, *(tangents[i] for i in perturbed), local=_Local(tangent, local.results, axes)
    )
    return results, [*map(types.sharded_as, result_tangents, map(jax.typeof, results))]


def _jvp_in_shard_map(primals: Leaves, tangents: Leaves, perturbed: list[int], local: _Local) -> tuple[Leaves, Leaves]:
    """Has JAX differentiate the function in `shard_map`, where a backward pass can keep each shard's products."""
    avals = [*map(jax.typeof, primals)]
    mesh, shards = types.mesh_of(avals), types.explicit_shards(local.axes, avals)
    in_specs, out_specs = shards.operand_specs(local.axes), shards.result_specs(local.axes)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names={*shards.sizes})
    def on_shards(*leaves: jax.Array) -> Leaves:
        # The transpose of `varying_over` is the sum of the shards' gradients, which is to be in float32.
        varying = (types.varying_over(leaves[i].astype(jnp.float32), shards.used) for i in perturbed)
        moving = (x.astype(leaves[i].dtype) for i, x in zip(perturbed, varying, strict=True))
        return tuple(_summed(shards, local, *with_replaced(leaves, perturbed, moving)))

    # Without the checkpoint, the backward pass would also keep the weights as they were gathered and cast.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    def of_perturbed(*values: jax.Array) -> Leaves:
        leaves = zip(with_replaced(primals, perturbed, values), in_specs, strict=True)
        return on_shards(*(types.resharded(x, mesh_axes_of_spec(spec, x.ndim)) for x, spec in leaves))

    return jax.jvp(of_perturbed, [primals[i] for i in perturbed], [tangents[i] for i in perturbed])


def _transpose(cotangents: Leaves, *leaves: Any, tree: Any, local: _Local) -> list[jax.Array | None]:
    linear = [i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    known, avals = [i for i in range(len(leaves)) if i not in linear], [leaves[i].aval for i in linear]
    names, unknown = local.axes.operands, [None] * len(leaves)

    def transposed(shards: Shards, *given: jax.Array) -> Leaves:
        def of_linear(*values: jax.Array) -> Leaves:
            return local.cast(shards, *with_replaced(unknown, known + linear, (*given[: len(known)], *values)))

        zeros = [
            jnp.zeros_like(given[-1], x.dtype, shards.shape(x.shape, names[i]))
            for i, x in zip(linear, avals, strict=True)
        ]
        return jax.linear_transpose(of_linear, *zeros)(list(given[len(known) :]))

    results = tuple(names[i] for i in linear)
    axes = dataclasses.replace(
        local.axes,
        operands=(*(names[i] for i in known), *local.axes.results),
        results=results,
        may_reduce_scatter=False,
        out_sharding=tuple(by_name(results, [*map(types.mesh_axes_of, avals)])),
    )
    operands = (*(leaves[i] for i in known), *map(ad.instantiate_zeros, cotangents))
    gradients = _per_shard(*operands, local=_Local(transposed, _plain(avals), axes))
    return with_replaced(unknown, linear, [*map(types.sharded_as, gradients, avals)])


_per_shard = Operation("per_shard", lambda *_, local: list(local.results), _implement, lambda *_, local: local.axes)
batching.primitive_batchers[_per_shard.primitive] = _batch
ad.primitive_jvps[_per_shard.primitive] = _jvp
ad.primitive_transposes[_per_shard.primitive] = _transpose
