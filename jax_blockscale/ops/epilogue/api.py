"""`apply_epilogue`, and the course of an epilogue around any kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale._compat import match_varying_axes
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import is_given
from jax_blockscale.backends import registry
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.fusion.split import Split
from jax_blockscale.ops.core.autodiff import is_traced, jvp_of_perturbed
from jax_blockscale.ops.core.primitive import Operation, with_rank
from jax_blockscale.ops.epilogue import activations
from jax_blockscale.ops.epilogue.lowering import lower_epilogue, max_n_shards, program_axis_names, whole_shape
from jax_blockscale.ops.epilogue.output_spec import OutputSpec, is_float
from jax_blockscale.ops.quantize.api import quantize
from jax_blockscale.sharding.axes import Axes, MeshAxesByDim
from jax_blockscale.sharding.types import resharded, sharded_as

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
    registry.check_known(implementation, "implementation")
    return _apply(epilogue, y, OutputSpec.checked(y.dtype, out_dtype, out_format, out_tensor_scale), implementation)


_STATIC = ["bind", "shape", "out_mesh_axes", "dropped", "get_row_mask"]


@functools.partial(jax.tree_util.register_dataclass, data_fields=["inputs"], meta_fields=_STATIC)
@dataclasses.dataclass(frozen=True)
class Product:
    """What an epilogue is applied to. Its functions are part of `jit`'s key, so they must not be made for each call."""

    inputs: Any  # the arrays that it is made from
    bind: Callable[..., Sequence[Any]]  # of the inputs, a program's operands, the program and `out_mesh_axes`
    shape: tuple[int, ...]  # as the kernel has it: [..., M, N]
    out_mesh_axes: MeshAxesByDim | None  # that are wanted of the product
    dropped: tuple[int, ...]  # axes of size one, from the end, that the epilogue does not see
    # Of a ragged product's inputs. The other rows are zero in every result.
    get_row_mask: Callable[[Any], jax.Array] | None

    @classmethod
    def bound_by(
        cls,
        bind: Callable[..., Sequence[Any]],
        inputs: Any,
        shape: tuple[int, ...],
        out_mesh_axes: MeshAxesByDim | None,
        dropped: Sequence[int] = (),
        get_row_mask: Callable[[Any], jax.Array] | None = None,
    ) -> Self:
        return cls(inputs, bind, shape, out_mesh_axes, tuple(dropped), get_row_mask)

    def kernel(self, operands: Sequence[Any], program: Program) -> Sequence[Any]:
        return self.bind(self.inputs, operands, program, self.out_mesh_axes)

    def unfused(self, dtype: np.dtype) -> jax.Array:
        """The product alone, shaped as the epilogue sees it."""
        y = lax.squeeze(self.kernel((), Program.cast(dtype))[0], self.dropped)
        return y if self.out_mesh_axes is None else resharded(y, self.out_mesh_axes)

    def row_mask(self) -> jax.Array | None:
        return self.get_row_mask(self.inputs) if self.get_row_mask else None


@functools.partial(jax.tree_util.register_dataclass, data_fields=["inputs"], meta_fields=[*_STATIC, "implementation"])
@dataclasses.dataclass(frozen=True)
class _InMemory(Product):
    """A product that has been computed already, and is its own input."""

    implementation: str | None

    def kernel(self, operands: Sequence[Any], program: Program) -> Sequence[Any]:
        return self.bind(self.inputs, operands, program, self.implementation)

    def unfused(self, dtype: np.dtype) -> jax.Array:
        return jnp.astype(self.inputs, dtype)


def check_callable(epilogue: Any) -> None:
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the product, or None, not {type(epilogue).__name__}")


def run(epilogue: Epilogue | None, product: Product, output_spec: OutputSpec, implementation: str | None) -> Any:
    check_callable(epilogue)
    if epilogue is None and output_spec.format is None:  # nothing to trace
        return product.unfused(output_spec.dtype)
    is_fixed = (epilogue is None or activations.is_pure(epilogue)) and not is_given(output_spec.tensor_scale)
    return (_run_jitted if is_fixed and not is_traced(product) else _run)(
        epilogue, product, output_spec, implementation
    )


def _run(epilogue: Epilogue | None, product: Product, output_spec: OutputSpec, implementation: str | None) -> Any:
    rank = len(product.shape)
    labels = tuple(axis for axis in range(-rank, 0) if axis not in product.dropped)
    (aval,) = _in_float32.trace(product).jaxpr.out_avals
    split = Split(_returning_arrays(epilogue), aval, labels, rank)

    program, operands = output_spec.add_to(split, product.shape[:-1])
    if any(result.format for result in program.results) or (program.results and not is_traced((product, operands))):
        results = output_spec.restore(product.kernel(operands, program), split.stored)
    else:
        results = _differentiable(product, split, program, operands) if program.results else []
    end = functools.partial(_end, output_spec=output_spec, implementation=implementation)
    return split.finish(results, end, product.row_mask)


_run_jitted = jax.jit(_run, static_argnums=(0, 2, 3))
_in_float32 = jax.jit(lambda product: product.unfused(FLOAT32))  # for its type, which `jit` remembers


def _differentiable(product: Product, split: Split, program: Program, operands: list[Any]) -> list[jax.Array]:
    """The program's results. Under differentiation the epilogue runs as plain JAX, after the product."""
    avals, (replay, traced) = [stored.aval for stored in split.stored], split.replay()

    @jax.custom_jvp
    def fused(product: Product, operands: list[Any], traced: list[jax.Array]) -> list[jax.Array]:
        results = zip(product.kernel(operands, program), avals, strict=True)
        return [sharded_as(result.reshape(aval.shape), aval) for result, aval in results]

    def replayed(product: Product, operands: list[Any], traced: list[jax.Array]) -> list[jax.Array]:
        y = product.unfused(FLOAT32)
        values = zip(replay(y, traced, product.row_mask()), program.results, strict=True)
        # All of a kernel's results vary over the manual axes that any operand does.
        return [match_varying_axes(value.astype(result.dtype), y, *operands)[0] for value, result in values]

    fused.defjvp(functools.partial(jvp_of_perturbed, replayed), symbolic_zeros=True)
    return fused(product, operands, traced)


def _returning_arrays(epilogue: Epilogue | None) -> Epilogue:
    def checked(y: jax.Array) -> Any:
        results = y if epilogue is None else epilogue(y)
        leaves = jax.tree.leaves(results, is_leaf=lambda node: isinstance(node, QuantizedArray))
        if not leaves or any(isinstance(leaf, QuantizedArray) for leaf in leaves):
            raise TypeError(f"epilogue must return plain arrays, not {results}; pass out_format to quantize them")
        return results

    return checked


def _end(leaf: Any, output_spec: OutputSpec, implementation: str | None) -> jax.Array | QuantizedArray:
    """Whatever of the ending the kernel has not done."""
    if isinstance(leaf, QuantizedArray):
        return leaf
    if not is_float((leaf := jnp.asarray(leaf)).dtype):
        return leaf
    if output_spec.format is None:
        return leaf.astype(output_spec.dtype)
    spec = SPECS[output_spec.format]
    if leaf.ndim < (1 if spec.block_rows == 1 else 2):
        raise ValueError(f"a result of shape {leaf.shape} has too few axes for out_format={output_spec.format}")
    leaf = leaf if leaf.dtype in checks.FLOAT_DTYPES else leaf.astype(FLOAT32)
    q = quantize(leaf, output_spec.format, tensor_scale=output_spec.tensor_scale, implementation=implementation)
    return output_spec.wrap(q.to_packed(), leaf.shape[-1])


def _apply(epilogue: Epilogue | None, y: jax.Array, output_spec: OutputSpec, implementation: str | None) -> Any:
    dropped = tuple(range(-2, -y.ndim))
    product = _InMemory(y, _bind, (1,) * len(dropped) + y.shape, None, dropped, None, implementation)
    # Even a bare cast is the named implementation's to run, or to refuse.
    return run(jax.nn.identity if epilogue is None else epilogue, product, output_spec, implementation)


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


_apply_epilogue = Operation(
    "apply_epilogue",
    _result,
    lower_epilogue,
    _axes,
    instead="leave out_format out and use fake_quantize",
)
