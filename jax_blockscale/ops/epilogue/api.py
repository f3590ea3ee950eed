"""Defines `apply_epilogue`, which runs an epilogue on an array that is already in memory, and its primitive."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.backends import registry
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core.autodiff import cotangents_of
from jax_blockscale.ops.core.primitive import Operation, with_rank
from jax_blockscale.ops.epilogue.autodiff import program_tangents
from jax_blockscale.ops.epilogue.lowering import (
    lower_epilogue,
    max_n_shards,
    program_axis_names,
    run_epilogue,
    whole_shape,
)
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.epilogue.producer import Producer
from jax_blockscale.ops.epilogue.run import run_with_epilogue
from jax_blockscale.sharding.axes import Axes

Epilogue = Callable[[jax.Array], Any]


def apply_epilogue(
    epilogue: Epilogue | None,
    y: ArrayLike,
    *,
    out_dtype: DTypeLike | None = None,
    out_format: Format | str | None = None,
    out_tensor_scale: ArrayLike | str | None = None,
    implementation: str | None = None,
) -> Any:
    """Computes `epilogue(y)` in float32 and casts or quantizes it, in one kernel, as `matmul` does with its result.

    The arguments mean what they do in `matmul`. `out_dtype` is `y.dtype` by default.

    >>> apply_epilogue(lambda y: jax.nn.relu(y) + jnp.arange(3.0), jnp.array([-1.0, 0.0, 1.0]))
    Array([0., 1., 3.], dtype=float32)
    """
    y = checks.float_array(y, "y")
    registry.check_known(implementation, "implementation")
    output_spec = OutputSpec.checked(y.dtype, out_dtype, out_format, out_tensor_scale)
    check_callable(epilogue)
    # Even a bare cast is the named implementation's to run, or to refuse.
    epilogue = jax.nn.identity if epilogue is None else epilogue
    return run_with_epilogue(_InMemory(y, implementation), epilogue, output_spec, implementation)


def check_callable(epilogue: Any) -> None:
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the matmul's result, or None, not {type(epilogue).__name__}")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["y"], meta_fields=["implementation"])
@dataclasses.dataclass(frozen=True)
class _InMemory(Producer):
    """This producer's values have been computed already, so its kernel runs the epilogue alone."""

    y: jax.Array
    implementation: str | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,) * len(self.dropped_axes) + self.y.shape

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return tuple(range(-2, -self.y.ndim))

    def stand_in(self) -> None:
        return None

    def fused(self, program: Program, epilogue_operands: Sequence[Any]) -> Sequence[Any]:
        return _bind(self.y, epilogue_operands, program, self.implementation)

    def unfused(self, dtype: np.dtype) -> jax.Array:
        return jnp.astype(self.y, dtype)

    def residual_dtype(self, out_dtype: np.dtype) -> np.dtype:
        return self.y.dtype


@functools.partial(jax.jit, static_argnames=("program", "implementation"))
def _bind(y: jax.Array, operands: Sequence[jax.Array], program: Program, implementation: str | None) -> Any:
    arrays = (with_rank(array, max(y.ndim, 2)) for array in (y, *operands))
    return _apply_epilogue(*arrays, program=program, implementation=implementation)


def _result(y: jax.Array, *operands: jax.Array, program: Program, implementation: str | None) -> Any:
    return program.result_types(whole_shape(y.shape, operands))


def _axes(result: Any, y: jax.Array, *operands: jax.Array, program: Program, implementation: str | None) -> Axes:
    operand_names, result_names = program_axis_names(program)
    limits = {"n": max_n_shards(program, y.shape[-1])}
    return Axes.of(([y, *operands], ["m n", *operand_names]), (result, result_names), "m n", limits)


def _jvp(primals: Any, tangents: Any, *, tree: Any, program: Program, implementation: str | None) -> tuple[Any, Any]:
    if program.quantizes:
        raise TypeError("apply_epilogue cannot be differentiated; leave out_format out and use fake_quantize instead")
    results = _apply_epilogue(*primals, program=program, implementation=implementation)
    return results, program_tangents(functools.partial(_unfused, program), primals, tangents, results)


def _transpose(cotangents: Any, *leaves: Any, tree: Any, program: Program, implementation: str | None) -> list[Any]:
    return cotangents_of(functools.partial(_unfused, program), leaves, cotangents)


def _unfused(program: Program, y: jax.Array, *operands: jax.Array) -> Any:
    return run_epilogue(None, y, operands, program)


_apply_epilogue = Operation("apply_epilogue", _result, lower_epilogue, _axes)
ad.primitive_jvps[_apply_epilogue.primitive] = _jvp
ad.primitive_transposes[_apply_epilogue.primitive] = _transpose
