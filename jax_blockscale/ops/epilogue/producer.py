"""Runs a user's epilogue together with the kernel that produces its input.

The epilogue is traced and split. Its element-wise part becomes a `Program`, which the producer's kernel runs on its
float32 accumulators, and the rest runs afterwards as plain JAX. Start at `run_with_epilogue`.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import is_given
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.fusion.split import Split
from jax_blockscale.ops.core.autodiff import is_traced
from jax_blockscale.ops.epilogue import activations
from jax_blockscale.ops.epilogue.autodiff import Differentiable
from jax_blockscale.ops.epilogue.output_spec import OutputSpec, is_float
from jax_blockscale.ops.quantize.api import quantize


class Producer(abc.ABC):
    """A `Producer` computes an epilogue's input: it is a matmul with its operands, or an array that is in memory.

    Subclasses are pytrees of their arrays, since they pass through `jit` and `custom_jvp`.
    """

    is_in_memory: ClassVar[bool] = False  # whether `unfused` is free, so that derivatives need no residual

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the accumulators as the kernel sees it, `[..., M, N]`."""

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        """Returns the axes of `shape`, counted from the end, that have size one and that the epilogue does not see."""
        return ()

    @abc.abstractmethod
    def fused(self, program: Program, epilogue_operands: Sequence[Any]) -> Sequence[Any]:
        """Runs the kernel with `program` as its epilogue, and returns the program's results."""

    @abc.abstractmethod
    def unfused(self, dtype: np.dtype) -> jax.Array:
        """Returns the epilogue's input in `dtype`, shaped and sharded as the epilogue sees it."""

    @abc.abstractmethod
    def residual_dtype(self, out_dtype: np.dtype) -> np.dtype:
        """Returns the dtype in which derivatives keep the epilogue's input, and its tangent."""

    def row_mask(self) -> jax.Array | None:
        """Returns which rows are in a group, or None if there are no groups. Other rows are zero in every result."""
        return None


def run_with_epilogue(
    producer: Producer, epilogue: Callable[[jax.Array], Any] | None, output_spec: OutputSpec, implementation: str | None
) -> Any:
    """Returns `epilogue` of the producer's values, with each result cast or quantized as `output_spec` says."""
    # An eager call is traced only once if its trace cannot go stale.
    is_cacheable = (epilogue is None or activations.is_pure(epilogue)) and not is_given(output_spec.tensor_scale)
    run = _run_jitted if is_cacheable and not is_traced(producer) else _run
    return run(producer, epilogue, output_spec, implementation)


def _run(
    producer: Producer, epilogue: Callable[[jax.Array], Any] | None, output_spec: OutputSpec, implementation: str | None
) -> Any:
    shape, dropped_axes = producer.shape, producer.dropped_axes
    axes = tuple(axis for axis in range(-len(shape), 0) if axis not in dropped_axes)
    (aval,) = _in_float32.trace(producer).jaxpr.out_avals
    checked = functools.partial(_checked_results, epilogue)
    split = Split(checked, aval, axes, len(shape), producer.row_mask, output_spec.fuses_transposes)

    program, operands = output_spec.add_to(split, shape[:-1])
    results: list[Any]
    if not program.results:
        results = []
    elif program.quantizes or not is_traced((producer, operands)):
        results = output_spec.restore(producer.fused(program, operands), split.stored)
    else:
        replay, traced = split.replay()
        differentiable = Differentiable(program, replay, producer.residual_dtype(output_spec.dtype))
        results = differentiable(producer, operands, traced)
    convert = functools.partial(_convert, output_spec=output_spec, implementation=implementation)
    return split.finish(results, convert)


_run_jitted = jax.jit(_run, static_argnums=(1, 2, 3))
_in_float32 = jax.jit(lambda producer: producer.unfused(FLOAT32))  # traced for its type only, which `jit` caches


def _checked_results(epilogue: Callable[[jax.Array], Any] | None, y: jax.Array) -> Any:
    results = y if epilogue is None else epilogue(y)
    leaves = jax.tree.leaves(results, is_leaf=lambda node: isinstance(node, QuantizedArray))
    if not leaves or any(isinstance(leaf, QuantizedArray) for leaf in leaves):
        raise TypeError(f"epilogue must return plain arrays, not {results}; pass out_format to quantize them")
    return results


def _convert(leaf: Any, output_spec: OutputSpec, implementation: str | None) -> jax.Array | QuantizedArray:
    """Casts or quantizes one of the epilogue's results, unless the kernel has done so."""
    if isinstance(leaf, QuantizedArray):
        return leaf
    if not is_float((leaf := jnp.asarray(leaf)).dtype):
        return leaf
    if (format := output_spec.format) is None:
        return leaf.astype(output_spec.dtype)
    if leaf.ndim < (1 if SPECS[format].block_rows == 1 else 2):
        raise ValueError(f"a result of shape {leaf.shape} has too few axes for out_format={format}")
    leaf = leaf if leaf.dtype in checks.FLOAT_DTYPES else leaf.astype(FLOAT32)
    q = quantize(leaf, format, tensor_scale=output_spec.tensor_scale, implementation=implementation)
    return output_spec.wrap(q.to_packed(), leaf.shape[-1])
