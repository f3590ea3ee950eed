"""`evaluate` runs a program in plain JAX. It defines what a program means, and is what runs on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.operations import ELEMENTWISE, NARROW_FLOATS
from jax_blockscale.fusion.program import Operand, Program, Result, Step
from jax_blockscale.reference.quantize import quantize


def evaluate(
    program: Program, accumulator: jax.Array, operands: Sequence[jax.Array], shape: tuple[int, ...]
) -> list[jax.Array | Packed]:
    """Returns the program's results. `accumulator` and the operands must broadcast to the matmul's `shape`."""
    operands = [_read(x, operand, shape) for x, operand in zip(operands, program.operands, strict=True)]
    values = [accumulator.astype(jnp.float32)]
    for step in program.steps[1:]:
        values.append(_step(step, [values[i] for i in step.inputs], operands, shape))

    def finish(result: Result, type: Any) -> jax.Array | Packed:
        value = jnp.broadcast_to(values[result.step], (*shape[:-1], shape[-1] // program.steps[result.step].span))
        if result.is_summed:
            tiles, rows = type.shape
            padded = pad_to(value.reshape(-1, shape[-1]), rows, tiles * TILE_N)
            return padded.reshape(rows, tiles, TILE_N).sum(axis=-1).mT
        if result.format is None:
            return (value.mT if result.transposed else value).astype(result.dtype)
        spec, scale = SPECS[result.format], result.tensor_scale
        given = None if scale is None else jnp.broadcast_to(operands[scale][..., 0], shape[:-1])
        # Without the barrier XLA may compute the values twice, for the scales and for the codes, with unequal bits.
        value = lax.optimization_barrier(value.astype(jnp.float32))
        return quantize(value, spec, spec.scale.rules[0], given, None)._replace(tensor_scale=None)

    return [*map(finish, program.results, program.result_types(shape))]


def _read(array: jax.Array, operand: Operand, shape: tuple[int, ...]) -> jax.Array:
    if operand.is_summed:
        return array.sum(axis=0)[: math.prod(shape[:-1])].reshape(*shape[:-1], 1)
    return array.mT if operand.transposed else array


def _step(step: Step, inputs: list[jax.Array], operands: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    match step.op, step.parameter:
        case "operand", int(index):
            return operands[index]
        case "coordinate", axis:
            sizes = [1] * len(shape)
            if isinstance(axis, int):
                sizes[axis] = shape[axis] // max(step.span, 1)
            return jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(sizes)
        case "slice", int(parity):
            return inputs[0][..., parity::2]
        case "interleave", _:
            halves = (jnp.broadcast_to(half, (*shape[:-1], shape[-1] // 2)) for half in inputs)
            return lax.collapse(jnp.stack([*halves], axis=-1), len(shape) - 1)
        case "cast", _:
            converted = lax.convert_element_type(inputs[0], step.dtype)
            # XLA on a GPU would skip a rounding that is followed by a wider cast.
            return lax.optimization_barrier(converted) if step.dtype in NARROW_FLOATS else converted
    operation = ELEMENTWISE[step.op]
    parameters = () if operation.parameter is None else (step.parameter,)
    return operation.function(*jnp.broadcast_arrays(*inputs), *parameters)
