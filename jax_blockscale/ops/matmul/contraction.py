"""Runs any contraction of two arrays as a `matmul`, which is what `dot_general`, `einsum` and `intercept` come down to.

The contracted axes are merged into K, and the weight's free axes into N. A quantized weight's storage decides the
order of both, so that its bytes stay where they are, and only the activations and the result are transposed.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array import regroup, storage
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.api import multiply
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.sharding.types import resharded

Label = str | int


class Contraction(NamedTuple):
    """A `Contraction` labels the axes of the activations, the weight and the result, as an einsum does.

    No array repeats a label, and each label is in at least two of the three.
    """

    x: Sequence[Label]
    w: Sequence[Label]
    result: Sequence[Label]
    order: Sequence[Label] = ()  # the order in which to merge a plain weight's contracted axes, if not its own

    @classmethod
    def of_dot_general(cls, dimension_numbers: Any, lhs_rank: int, rhs_rank: int) -> "Contraction":
        """Returns the contraction that has `lhs` as its activations."""
        (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
        shared = dict(zip((*rhs_contracted, *rhs_batch), (*lhs_contracted, *lhs_batch), strict=True))
        lhs, rhs = list(range(lhs_rank)), [shared.get(axis, lhs_rank + axis) for axis in range(rhs_rank)]
        free = (label for label in (*lhs, *rhs) if label not in shared.values())
        return cls(lhs, rhs, [*lhs_batch, *free], lhs_contracted)

    def swapped(self) -> "Contraction":
        return self._replace(x=self.w, w=self.x)

    @property
    def contracted(self) -> list[Label]:
        return [*self.order] or [label for label in self.w if label not in self.result]


class NotBlockedAlongK(ValueError):
    """`NotBlockedAlongK` is raised for a quantized operand whose blocks do not run along contracted axes."""


def contract(
    x: Operand,
    w: Operand,
    labels: Contraction,
    *,
    bias: Any = None,
    epilogue: Epilogue | None = None,
    input_format: Any = None,
    out_dtype: Any = None,
    out_format: Any = None,
    out_tensor_scale: Any = None,
    recipe: Any = None,
    key: jax.Array | None = None,
    precision: Any = None,
    split_k: int | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> Any:
    """Contracts checked arrays. The options are `matmul`'s, and refer to the contraction's result."""
    plan, sizes = Plan.of(labels, w), dict(zip((*labels.x, *labels.w), (*x.shape, *w.shape), strict=True))
    shape = tuple(sizes[label] for label in labels.result)
    options = arguments.options(x, input_format, precision, split_k, implementation)
    output_spec = OutputSpec.checked(jnp.result_type(x.dtype, w.dtype), out_dtype, out_format, out_tensor_scale)
    training = Training.checked(recipe, key, {"x": x, "w": w}, input_format)
    mesh_axes = arguments.checked_out_sharding(out_sharding, len(shape), (x, w))
    check_callable(epilogue)
    if bias is not None:
        bias = checks.coefficients(bias, "bias")
        if not arguments.broadcasts_to(bias.shape, shape):
            raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}")
        bias = jax.lax.broadcast_to_rank(bias, len(shape))

    partial = (*labels.result, *plan.summed)
    accumulator = merging([sizes[label] for label in partial], partial, plan.accumulator_groups)
    out_mesh_axes = None
    if mesh_axes is not None:
        out_mesh_axes = tuple(each or () for each in accumulator.labels([*mesh_axes, *[()] * len(plan.summed)]))

    def as_result(y: jax.Array) -> jax.Array:
        y = accumulator.inverse().apply(y)
        if plan.summed:
            y = y.sum(range(len(shape), y.ndim))
            y = y if bias is None else y + bias
        return y if mesh_axes is None else resharded(y, mesh_axes)

    run = functools.partial(
        multiply,
        *plan.operands(x, w),
        None if bias is None or plan.summed else plan.bias(bias, sizes),
        # XLA can cancel a transpose against the next product's, which it cannot do inside a kernel.
        output_spec=dataclasses.replace(output_spec, fuses_transposes=False),
        options=options,
        training=training,
        out_mesh_axes=out_mesh_axes,
    )
    if epilogue is None and output_spec.format is None and not plan.summed:
        return as_result(run(None))
    return run(as_result if epilogue is None else lambda y: epilogue(as_result(y)))


@dataclasses.dataclass(frozen=True)
class Plan:
    """A `Plan` says which labels become which axes of `[batch..., m..., K] @ [batch..., K, N]`."""

    labels: Contraction
    batch: list[Label]  # includes free axes that the weight has stacked, along which x is broadcast
    m: list[Label]  # not merged, since they may be sharded
    k: list[Label]
    n: list[Label]

    @classmethod
    def of(cls, labels: Contraction, w: Operand) -> "Plan":
        order, k, stacked = list(labels.w), labels.contracted, []
        if isinstance(w, QuantizedArray):
            view = storage.view(w)
            axes = (axis for source_axis in range(view.source_rank) for axis in view.along(source_axis))
            order = list(dict.fromkeys((*(labels.w[axis] for axis in axes), *order)))
            stacked = [labels.w[axis] for axis in regroup.stacked_axes(w) if w.shape[axis] != 1]
            blocked = [labels.w[axis] for axis in regroup.blocked_axes(w)]
            k = blocked if {*blocked} <= {*k} else [label for label in order if label in k and label not in stacked]
        batch = [label for label in order if label not in k and (label in labels.x or label in stacked)]
        m = [label for label in labels.x if label not in labels.w]
        return cls(labels, batch, m, k, [label for label in order if label not in (*batch, *k)])

    @property
    def summed(self) -> list[Label]:
        """Returns the contracted labels that are not blocked. The matmul has them as a batch, which is then summed."""
        return [label for label in self.batch if label not in self.labels.result]

    @property
    def accumulator_groups(self) -> list[list[Label]]:
        return [*([label] for label in self.batch), *([[label] for label in self.m] or [[]]), self.n]

    def operands(self, x: Operand, w: Operand) -> tuple[Operand, Operand]:
        """Returns the matmul's operands, or raises `NotBlockedAlongK`. A quantized one is only given a view."""
        x_groups = [*self.accumulator_groups[:-1], self.k]
        w_groups = [*(self.accumulator_groups[:-2] if self.batch else ()), self.k, self.n]
        return self._operand(x, self.labels.x, x_groups, -1), self._operand(w, self.labels.w, w_groups, -2)

    def bias(self, bias: jax.Array, sizes: dict[Label, int]) -> jax.Array:
        """Returns a bias that has the result's rank as one that has the accumulator's."""
        own = dict(zip(self.labels.result, bias.shape, strict=True))
        if any(own[label] != 1 for label in self.n):
            bias = jnp.broadcast_to(bias, [sizes[label] if label in self.n else own[label] for label in own])
        return merging(bias.shape, self.labels.result, self.accumulator_groups).apply(bias)

    def _operand(self, array: Operand, labels: Sequence[Label], groups: list[list[Label]], k_axis: int) -> Operand:
        view = merging(array.shape, labels, groups)
        if not isinstance(array, QuantizedArray):
            return view.apply(array)
        if _as_operand.eval_shape(viewed := regroup.viewed(array, view), k_axis) is not None:
            return viewed
        contracted = [labels.index(label) - len(labels) for label in self.labels.contracted]
        raise NotBlockedAlongK(
            f"the operand of shape {array.shape} is {regroup.blocks_described(array)}, but {_advice(contracted)}"
        )


_as_operand = jax.jit(arguments.as_operand, static_argnums=1)  # traced for its type only, which `jit` caches


def _advice(contracted: Sequence[int]) -> str:
    """Says which axes of an operand are contracted, and gives the longest run of them that `quantize` takes."""
    if not contracted:
        return "none of its axes is contracted; dequantize it"
    first = last = max(contracted)
    while first - 1 in contracted:
        first -= 1
    axis = last if first == last else tuple(range(first, last + 1))
    which = f"axis {last} is" if len(contracted) == 1 else f"the axes {tuple(contracted)} are"
    return f"{which} contracted; quantize it with axis={axis}"


def merging(shape: Sequence[int], labels: Sequence[Label], groups: Sequence[Sequence[Label]]) -> View:
    """Returns the view that merges each group's axes. It skips the labels that the array lacks."""
    return View.merging(shape, ([labels.index(label) for label in group if label in labels] for group in groups))
