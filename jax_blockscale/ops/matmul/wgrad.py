"""Defines the primitive for wgrad, the gradient of a matmul's weight: `x.mT @ cotangent`.

Wgrad contracts the forward matmul's M, so the wgrad of an M-grouped matmul is K-grouped. Axis names here are those of
the forward matmul. autodiff.py has the derivative rules.
"""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.interface import MatmulKind, MatmulOptions
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.matmul.wgrad_recipe import WgradQuantizer
from jax_blockscale.ops.quantize.lowering import choose_backend, run_dequantize
from jax_blockscale.sharding.axes import Axes, MeshAxesByDim, with_batch


@dataclasses.dataclass(frozen=True)
class Weight:
    """A `Weight` is the type of the weight whose gradient is computed. `vmap` may put more axes in front of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    mesh_axes: MeshAxesByDim


def _result(
    operands: MatmulOperands, cotangent: jax.Array, training: Training | None, weight: Weight
) -> jax.ShapeDtypeStruct:
    added = _result_rank(operands, cotangent) - len(weight.shape)
    mapped = jnp.broadcast_shapes(*(leaf.shape[:added] for leaf in jax.tree.leaves((operands, cotangent, training))))
    return jax.ShapeDtypeStruct((*mapped, *weight.shape), weight.dtype)


def _result_rank(operands: MatmulOperands, cotangent: jax.Array) -> int:
    """Returns the rank of the gradient. An M-grouped matmul's weight has one more axis, for its experts."""
    return cotangent.ndim + (operands.kind is MatmulKind.M_GROUPED)


def _axes(
    result: Any, operands: MatmulOperands, cotangent: jax.Array, training: Training | None, weight: Weight
) -> Axes:
    own = operands.axis_names
    names = (own, "m n", training and training.axis_names)
    axes = Axes.of(((operands, cotangent, training), names), (result, own.w), "m n k e", may_reduce_scatter=True)
    return axes.with_out_sharding(with_batch(own.w, len(weight.mesh_axes)), weight.mesh_axes)


def _implement(
    operands: MatmulOperands, cotangent: jax.Array, training: Training | None, weight: Weight, site: Site
) -> jax.Array:
    shards, rank = site.shards, cotangent.ndim - 2
    names = with_batch(operands.axis_names.w, _result_rank(operands, cotangent))
    mapped = len(names) - len(weight.shape)
    # The gradient is summed over the batch axes that share one weight.
    shared = [axis for axis in range(mapped, rank) if weight.shape[axis - mapped] == 1]
    summed = shards.axes("m", *(names[axis] for axis in shared))
    dtype = FLOAT32 if summed else weight.dtype

    x = operands.x
    if isinstance(x, QuantizedArray):
        backend = choose_backend("dequantize", x, operands.options.implementation, site)
        # Its values may be beyond float16's range.
        x = run_dequantize(backend, x, jnp.promote_types(cotangent.dtype, jnp.bfloat16))
    for seed in jax.tree.leaves(training):  # `vmap` may map the key alone
        cotangent = jnp.broadcast_to(cotangent, jnp.broadcast_shapes(cotangent.shape, (*seed.shape[:-1], 1, 1)))
    local = _LocalWgrad(operands, training and training.with_stream(shards.unique_index()), site)
    if operands.kind is MatmulKind.M_GROUPED:
        bounds = cast(MGroupedOperands, operands).shard_bounds(shards, weight.shape[-3] // shards.count("e"))
        partial = local.batched_k_grouped(x, cotangent, bounds, FLOAT32 if shared else dtype)
        partial = partial.sum(axis=shared, keepdims=True)
    else:
        partial = local.dense(_as_rows(x, shared), _as_rows(cotangent, shared), dtype)
    return shards.reduce(partial, names, summed).astype(weight.dtype)


def _as_rows(x: jax.Array, shared: list[int]) -> jax.Array:
    """Moves the `shared` batch axes into the rows, and leaves ones in their place."""
    m = math.prod(x.shape[axis] for axis in (*shared, -2))
    kept = (1 if axis in shared else size for axis, size in enumerate(x.shape[:-2]))
    return jnp.moveaxis(x, shared, range(-2 - len(shared), -2)).reshape(*kept, m, x.shape[-1])


@dataclasses.dataclass(frozen=True)
class _LocalWgrad:
    """A `_LocalWgrad` computes one shard's `x.mT @ cotangent`, on operands quantized by the recipe if there is one."""

    operands: MatmulOperands
    training: Training | None
    site: Site

    def dense(self, x: jax.Array, cotangent: jax.Array, dtype: np.dtype) -> jax.Array:
        operands = MatmulOperands(x.mT, cotangent, None, self._options)
        if self.training is not None:
            operands = WgradQuantizer(self.training, self.site).dense(operands)
        return self._run(operands, Program.cast(dtype))

    def batched_k_grouped(self, x: jax.Array, cotangent: jax.Array, bounds: jax.Array, dtype: np.dtype) -> jax.Array:
        rank = x.ndim - 2
        batch = jnp.broadcast_shapes(*(array.shape[:rank] for array in (x, cotangent, bounds)))
        shape = (*batch, bounds.shape[-1] - 1, x.shape[-1], cotangent.shape[-1])
        if 0 in (*shape, x.shape[-2]):
            return jnp.zeros(shape, dtype)
        if rank == 0:
            return self._k_grouped(x, cotangent, bounds, dtype)
        stacks = [lax.collapse(jnp.broadcast_to(a, batch + a.shape[rank:]), 0, rank) for a in (x, cotangent, bounds)]
        unshared = self.operands.with_options(shares_cotangent=False)  # XLA cannot merge a call inside a loop

        def of_one(each: Any) -> jax.Array:
            index, (x, cotangent, bounds) = each
            own = _LocalWgrad(unshared, self.training and self.training.with_stream(index), self.site)
            return own._k_grouped(x, cotangent, bounds, dtype)

        return lax.map(of_one, (jnp.arange(math.prod(batch)), stacks)).reshape(shape)

    def _k_grouped(self, x: jax.Array, cotangent: jax.Array, bounds: jax.Array, dtype: np.dtype) -> jax.Array:
        operands, program = KGroupedOperands(x.mT, cotangent, None, self._options, bounds), Program.cast(dtype)
        if self.training is None:
            return self._run(operands, program)
        operands, scales = WgradQuantizer(self.training, self.site).grouped(operands)
        for scale in scales:
            program = program.preceded_by("mul", scale, "scale of the group")
        return self._run(operands, program, *scales)

    @property
    def _options(self) -> MatmulOptions:
        return dataclasses.replace(self.operands.options, x_is_transposed=True, w_is_transposed=False)

    def _run(self, operands: MatmulOperands, program: Program, *epilogue_operands: jax.Array) -> jax.Array:
        return lower_matmul(operands, epilogue_operands, program, self.site)[0]


# Wgrad takes the forward operands with None for `w` and `bias`, the result's cotangent, and a `Training` or None.
wgrad = Operation("weight_gradient", _result, _implement, _axes)
