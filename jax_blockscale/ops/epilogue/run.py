"""Runs a user's epilogue together with the kernel that produces its input.

The epilogue is traced and split. Its element-wise part becomes a `Program`, which the producer's kernel runs on its
float32 accumulators, and the rest runs afterwards as plain JAX. Start at `run_with_epilogue`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import is_given
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.program import FLOAT32
from jax_blockscale.fusion.split import Split
from jax_blockscale.ops.core.autodiff import is_traced
from jax_blockscale.ops.epilogue import activations
from jax_blockscale.ops.epilogue.autodiff import Differentiable, for_policies
from jax_blockscale.ops.epilogue.output_spec import OutputSpec, is_float
from jax_blockscale.ops.epilogue.producer import Producer
from jax_blockscale.ops.quantize.api import quantize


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
    elif not is_traced((producer, operands)):
        results = output_spec.restore(producer.fused(program, operands), split.stored)
    else:
        (replay, traced), stand_in = split.replay(), producer.stand_in()
        if program.quantizes:
            results = output_spec.restore(producer.fused(program, operands), split.stored)
        else:
            dtype = producer.residual_dtype(output_spec.dtype)
            results = Differentiable(program, replay, dtype, stand_in)(producer, operands, traced)
        names = (replay.checkpoint_names([value]) for value in replay.results)
        results = [for_policies(result, stand_in, own) for result, own in zip(results, names, strict=True)]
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
