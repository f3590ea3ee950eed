"""Defines the derivative of a producer together with its fused epilogue.

The results come from the fused kernel, as they do without differentiation. That kernel also writes at most one
*residual*: the value from which the derivative recomputes whatever else it reads, such as an activation's input.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import zero_from_primal
from jax.interpreters import ad

from jax_blockscale._compat import match_varying_axes
from jax_blockscale.fusion.graph import Value
from jax_blockscale.fusion.moves import from_storage
from jax_blockscale.fusion.program import FLOAT32, Program, Result
from jax_blockscale.fusion.replay import Replay
from jax_blockscale.ops.core.autodiff import is_perturbed, jvp_of_perturbed, with_replaced, without_dead_code
from jax_blockscale.ops.core.saveable import StandIn, saveable
from jax_blockscale.ops.epilogue.producer import Producer
from jax_blockscale.sharding.types import sharded_as, varying_axes

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Differentiable:
    """A `Differentiable` runs a program in a producer's kernel, and has the derivatives of the program's `replay`."""

    program: Program
    replay: Replay
    dtype: np.dtype  # of the residual, if that is float32 in the epilogue, and of the accumulator's tangent
    stand_in: StandIn | None

    def __call__(self, producer: Producer, operands: list[Any], traced: Arrays) -> Arrays:
        """Returns the arrays of `replay.results`. `operands` are the program's, and `traced` are the replay's."""
        function = jax.custom_jvp(self._fused)
        function.defjvp(self._jvp, symbolic_zeros=True)
        return function(producer, operands, traced)

    def _fused(self, producer: Producer, operands: list[Any], traced: Arrays) -> Arrays:
        arrays = zip(producer.fused(self.program, operands), self.program.results, self.replay.results, strict=True)
        return [
            sharded_as(from_storage(array, self.replay.fused[value].labels, result.transposed), value.aval)
            for array, result, value in arrays
        ]

    def _jvp(self, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Arrays, list[Any]]:
        replay, (producer, operands, traced) = self.replay, primals
        sources = zip((replay.accumulator, *replay.traced), (tangents[0], *tangents[2]), strict=True)
        perturbed = replay.perturbed_by(value for value, t in sources if any(map(is_perturbed, jax.tree.leaves(t))))
        residual = replay.residual(perturbed)
        saved = {}
        if residual is not None and self._can_write(residual, producer, operands):
            kernel, index = self._also_writing(residual)
            arrays = kernel(*primals)
            names = replay.checkpoint_names(replay.read_by_derivative(perturbed))
            results, saved[residual] = arrays[: len(replay.results)], for_policies(arrays[index], self.stand_in, names)
        else:
            results = self(*primals)
        changed = [value for value in replay.results if value in perturbed]

        def changes() -> Arrays:
            y, y_tangent = jvp_of_perturbed(lambda each: each.unfused(self.dtype), (producer,), tangents[:1])
            y = jnp.zeros_like(y) if residual is None or saved else y  # nothing reads the zeros
            arrays = {replay.accumulator: y, **dict(zip(replay.traced, traced, strict=True))}
            given = dict(zip(arrays, (y_tangent, *tangents[2]), strict=True))
            given = {value: tangent for value, tangent in given.items() if value in perturbed}
            # Without the checkpoint, the backward pass would keep every float32 value that the derivative reads.
            linear = functools.partial(self._tangents, changed, arrays, given, saved, perturbed, producer.row_mask())
            return jax.checkpoint(linear, prevent_cse=False)()

        by_value = dict(zip(changed, without_dead_code(changes) if changed else (), strict=True))
        return results, [
            match_varying_axes(by_value[value].astype(result.dtype), result)[0]
            if value in by_value
            else zero_from_primal(result, symbolic_zeros=True)
            for value, result in zip(replay.results, results, strict=True)
        ]

    def _can_write(self, residual: Value, producer: Producer, operands: list[Any]) -> bool:
        """Tells whether the kernel is to write `residual`. If not, the derivative starts from the unfused producer."""
        # In `shard_map`, all of a kernel's results vary over the manual axes that any operand does.
        has_its_type = varying_axes((producer, operands)) <= residual.aval.manual_axis_type.varying
        return self.stand_in is not None and has_its_type

    def _also_writing(self, residual: Value) -> tuple[Differentiable, int]:
        """Returns a `Differentiable` that has `residual` among its results, and its index there."""
        program, replay = self.program, self.replay
        step, dtype = replay.fused[residual].step, self.dtype if residual.aval.dtype == FLOAT32 else residual.aval.dtype
        for index, (value, result) in enumerate(zip(replay.results, program.results, strict=True)):
            if value is residual and result.dtype in (dtype, residual.aval.dtype):
                return self, index
        program = dataclasses.replace(program, results=(*program.results, Result(step, dtype)))
        replay = dataclasses.replace(replay, results=(*replay.results, residual))
        return dataclasses.replace(self, program=program, replay=replay), len(self.program.results)

    def _tangents(
        self,
        targets: Sequence[Value],
        arrays: dict[Value, jax.Array],
        tangents: dict[Value, jax.Array],
        saved: dict[Value, jax.Array],
        perturbed: set[Value],
        row_mask: jax.Array | None,
    ) -> Arrays:
        """Returns the targets' tangents. The `saved` residual takes the place of the one that `arrays` would give."""

        def jvp(targets: Sequence[Value], arrays: dict[Value, jax.Array], tangents: dict[Value, jax.Array]) -> Arrays:
            def replayed(*changed: jax.Array) -> Arrays:
                given = arrays | dict(zip(tangents, changed, strict=True))
                return self.replay(targets, {value: _widened(x, value) for value, x in given.items()}, row_mask)

            primals = [_widened(arrays[value], value) for value in tangents]
            return jax.jvp(replayed, primals, [_widened(t, value) for value, t in tangents.items()])[1]

        for residual in perturbed.intersection(saved):
            tangents = tangents | {residual: jvp([residual], arrays, tangents)[0]}
        return jvp(targets, arrays | saved, tangents)


def for_policies(result: Any, stand_in: StandIn | None, names: Sequence[str]) -> Any:
    """Returns a kernel's result such that a checkpoint policy that saves the product, or one of `names`, saves it.

    Any result that was not saved would have the kernel run again.
    """
    result = result if stand_in is None else saveable(result, stand_in)
    return functools.reduce(checkpoint_name, names, result)


def program_tangents(
    unfused: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any], results: Arrays
) -> list[Any]:
    """Returns the tangents of a primitive's `results`, given a function that evaluates its program in plain JAX.

    A primitive needs this for second derivatives through a `scan`, which drops the rule of every `custom_jvp` in the
    forward pass, that of `Differentiable` included.
    """
    floats = [index for index, result in enumerate(results) if jnp.issubdtype(result.dtype, jnp.floating)]

    def changes() -> Arrays:
        every = jvp_of_perturbed(unfused, tuple(primals), tuple(tangents))[1]
        return [match_varying_axes(sharded_as(every[i], jax.typeof(results[i])), results[i])[0] for i in floats]

    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return with_replaced(zeros, floats, without_dead_code(changes))


def _widened(array: jax.Array, value: Value) -> jax.Array:
    """Returns an array in the dtype that its `value` has in the epilogue."""
    return array if array.dtype == value.aval.dtype else array.astype(value.aval.dtype)
