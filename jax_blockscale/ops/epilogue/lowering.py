"""Lowers an epilogue's `Program` as a pass of its own, and says how a program may be sharded."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, EpilogueProblem, Unsupported
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.evaluate import evaluate
from jax_blockscale.fusion.program import Operand, Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.sharding.axes import max_shards_for_blocks, with_batch
from jax_blockscale.sharding.shards import Shards


def whole_shape(shape: tuple[int, ...], operands: Sequence[jax.Array]) -> tuple[int, ...]:
    """Broadcasts the batch axes of a matmul's `shape` with those of `operands`, which `vmap` may map on their own."""
    return (*jnp.broadcast_shapes(shape[:-2], *(operand.shape[:-2] for operand in operands)), *shape[-2:])


def program_axis_names(program: Program) -> tuple[list[str], list[str]]:
    """Returns the axis names of the program's operands and of its results, for `Axes.of`."""
    operands, results = (
        ["n m" if x.transposed else "m n" for x in side] for side in (program.operands, program.results)
    )
    return operands, results


def max_n_shards(program: Program, columns: int) -> int:
    """Returns `max_shards` for N. No shard may split a pair of columns, or a block of a quantized result."""
    blocks = (program.steps[r.step].span * SPECS[r.format].block_length(1) for r in program.results if r.format)
    return max_shards_for_blocks(columns, math.lcm(*blocks, *(step.span or 1 for step in program.steps)))


def program_on_shard(
    program: Program, operands: Sequence[jax.Array], shape: tuple[int, ...], shards: Shards
) -> tuple[Program, tuple[jax.Array, ...]]:
    """Returns the program and its operands for one shard of `shape`.

    A kernel counts coordinates from zero. So each coordinate along a sharded axis becomes an operand, which holds the
    shard's positions in the whole array.
    """
    steps, kinds, arrays = list(program.steps), list(program.operands), list(operands)
    for index, step in enumerate(steps):
        axis = step.parameter if step.op == "coordinate" else None
        if isinstance(axis, int) and shards.axes(name := with_batch("m n", len(shape))[axis]):
            sizes = [1] * len(shape)
            sizes[axis] = size = shape[axis] // max(step.span, 1)
            steps[index] = step._replace(op="operand", parameter=len(arrays))
            kinds.append(Operand(step.span))
            arrays.append((shards.index(name) * size + jnp.arange(size, dtype=jnp.int32)).reshape(sizes))
    return dataclasses.replace(program, steps=tuple(steps), operands=tuple(kinds)), tuple(arrays)


def lower_epilogue(y: jax.Array, *operands: jax.Array, program: Program, implementation: str | None, site: Site) -> Any:
    """Chooses a back end, reports it, and runs the program on one shard of `y`."""
    program, operands = program_on_shard(program, operands, whole_shape(y.shape, operands), site.shards)
    backend, reason = registry.choose(implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    kernel = _plan(backend, y, operands, program)
    name, fused = (backend.name, program.names) if backend and kernel else (registry.REFERENCE, ())
    site.report(KernelReport("apply_epilogue", name, fused, {"y": describe(y)}, program.outside))
    return kernel() if kernel else run_epilogue(None, y, operands, program)


def run_epilogue(backend: Backend | None, y: jax.Array, operands: Sequence[jax.Array], program: Program) -> Any:
    """Runs the program on `y` by the back end's kernel. Empty arrays, bare casts and the reference run as plain JAX."""
    kernel = _plan(backend, y, operands, program)
    return kernel() if kernel else evaluate(program, y, operands, whole_shape(y.shape, operands))


def _plan(
    backend: Backend | None, y: jax.Array, operands: Sequence[jax.Array], program: Program
) -> Callable[[], Any] | None:
    """Returns the back end's kernel for the program, or None if XLA is to run it."""
    shape = whole_shape(y.shape, operands)
    if backend is None or 0 in shape or program.only_casts:
        return None
    kernel = backend.plan_epilogue(EpilogueProblem.of(program, shape, (), operands), y, operands)
    return None if isinstance(kernel, Unsupported) else kernel
