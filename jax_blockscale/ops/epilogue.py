"""`apply_epilogue`, and the course of an epilogue around any kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.fusion.split import Split
from jax_blockscale.ops import epilogue_lowering
from jax_blockscale.ops.ending import Ending, is_float
from jax_blockscale.ops.primitive import Operation, result_type, with_rank
from jax_blockscale.ops.quantize import quantize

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
    """`epilogue(y)` in float32, cast or quantized: what `matmul` does after its product, as one kernel.

    The arguments mean what they do in `matmul`. `out_dtype` is `y.dtype` by default.

    >>> apply_epilogue(lambda y: jax.nn.relu(y) + jnp.arange(3.0), jnp.array([-1.0, 0.0, 1.0]))
    Array([0., 1., 3.], dtype=float32)
    """
    y = checks.float_array(y, "y")
    registry.check_built(implementation, "implementation")
    return _apply(epilogue, y, Ending.checked(y.dtype, out_dtype, out_format, out_tensor_scale), implementation)


@dataclasses.dataclass(frozen=True)
class Product:
    """What an epilogue is applied to."""

    kernel: Callable[[Sequence[Any], Program], Sequence[Any]]  # runs a program, given its operands
    inputs: Any  # the arrays that it is made from
    shape: tuple[int, ...]  # as the kernel has it: [..., M, N]
    dropped: Sequence[int]  # axes of size one, from the end, that the epilogue does not see
    kept_rows: Callable[[], jax.Array] | None = None  # of a ragged product: all others are zero in every result


def run(epilogue: Epilogue | None, product: Product, ending: Ending, implementation: str | None) -> Any:
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the product, or None, not {type(epilogue).__name__}")
    rank = len(product.shape)
    labels = tuple(axis for axis in range(-rank, 0) if axis not in product.dropped)
    aval = result_type(product.inputs, tuple(product.shape[axis] for axis in labels), FLOAT32)
    split = Split(_returning_arrays(epilogue), aval, labels, rank)

    program, operands = ending.add_to(split, product.shape[:-1])
    results = product.kernel(operands, program) if program.results else []
    end = functools.partial(_end, ending=ending, implementation=implementation)
    return split.finish(ending.restore(results, split.stored), end, product.kept_rows)


def _returning_arrays(epilogue: Epilogue | None) -> Epilogue:
    def checked(y: jax.Array) -> Any:
        results = y if epilogue is None else epilogue(y)
        leaves = jax.tree.leaves(results, is_leaf=lambda node: isinstance(node, QuantizedArray))
        if not leaves or any(isinstance(leaf, QuantizedArray) for leaf in leaves):
            raise TypeError(f"epilogue must return plain arrays, not {results}; pass out_format to quantize them")
        return results

    return checked


def _end(leaf: Any, ending: Ending, implementation: str | None) -> jax.Array | QuantizedArray:
    """Whatever of the ending the kernel has not done."""
    if isinstance(leaf, QuantizedArray):
        return leaf
    if not is_float((leaf := jnp.asarray(leaf)).dtype):
        return leaf
    if ending.format is None:
        return leaf.astype(ending.dtype)
    spec = SPECS[ending.format]
    if leaf.ndim < (1 if spec.block_rows == 1 else 2):
        raise ValueError(f"a result of shape {leaf.shape} has too few axes for out_format={ending.format}")
    leaf = leaf if leaf.dtype in checks.FLOAT_DTYPES else leaf.astype(FLOAT32)
    q = quantize(leaf, ending.format, tensor_scale=ending.tensor_scale, implementation=implementation)
    return ending.wrap(q.to_packed(), leaf.shape[-1])


def _apply(epilogue: Epilogue | None, y: jax.Array, ending: Ending, implementation: str | None) -> Any:
    dropped = range(-2, -y.ndim)
    kernel = functools.partial(_bind, y, implementation=implementation)
    return run(epilogue, Product(kernel, y, (1,) * len(dropped) + y.shape, dropped), ending, implementation)


@functools.partial(jax.jit, static_argnames=("program", "implementation"))
def _bind(y: jax.Array, operands: Sequence[jax.Array], program: Program, implementation: str | None) -> Any:
    arrays = (with_rank(array, max(y.ndim, 2)) for array in (y, *operands))
    return _apply_epilogue(*arrays, program=program, implementation=implementation)


def _result(y: jax.Array, *operands: jax.Array, program: Program, implementation: str | None) -> Any:
    return program.result_types(epilogue_lowering.whole_shape(y.shape, operands))


_apply_epilogue = Operation("apply_epilogue", _result, epilogue_lowering.implement, instead="call the function itself")
