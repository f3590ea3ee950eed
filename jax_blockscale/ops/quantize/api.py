"""Defines `quantize`, `dequantize` and `fake_quantize`, and the primitives of the first two."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale._compat import match_varying_axes
from jax_blockscale.array import storage, trees
from jax_blockscale.array.packed import packed_types
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import (
    check_tensor_scale,
    is_given,
    refuse_unused_tensor_scale,
    tensor_scale_per_row,
)
from jax_blockscale.array.view import View
from jax_blockscale.backends import registry
from jax_blockscale.formats import SPECS, Format, as_format
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.primitive import Operation, Site, with_rank
from jax_blockscale.ops.quantize.lowering import choose_converter, quantize_shard, run_dequantize
from jax_blockscale.reference import elements
from jax_blockscale.sharding.axes import Axes, max_shards_for_blocks
from jax_blockscale.sharding.types import sharded_as, take_along, varying_axes


def quantize(
    x: ArrayLike,
    format: Format | str,
    *,
    axis: int | Sequence[int] = -1,
    scale_rule: str | None = None,
    tensor_scale: ArrayLike | str | None = None,
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> QuantizedArray:
    """Quantizes `x` in blocks along `axis`, which may have any length. The result has the shape of `x`.

    The axes before `axis` stack matrices, and those after it are the rows of each. If none is after it, the one before
    it is the rows.

    Args:
        x: a bfloat16, float16 or float32 array.
        format: a `Format` or its name.
        axis: the axis that a matmul will contract: 0 for a `[K, N]` weight. A tuple of neighbouring axes is blocked as
            one: `(0, 1)` for a `[heads, size, N]` weight.
        scale_rule: for MX formats "rceil" (default), "floor", "even" or "mse"; for `nvfp4` "nearest"
            (default) or "mse"; for the integer formats "rceil" (default) or "mse".
        tensor_scale: `nvfp4`'s multiplier. By default amax / 2688 of each matrix; "row" for one a row; or given.
        key: a PRNG key, to round stochastically and not to the nearest.
        implementation: as in `matmul`. All write the same bytes.

    >>> quantize(np.ones((64, 8), np.float32), "mxfp4", axis=0)
    QuantizedArray(mxfp4, shape=(64, 8), axis=-2, dtype=float32, nbytes=272)
    >>> quantize(np.ones((4, 16, 8), np.float32), "mxfp4", axis=(0, 1))
    QuantizedArray(mxfp4, shape=(4, 16, 8), axis=(-3, -2), dtype=float32, nbytes=272)
    """
    x, format = checks.float_array(x, "x"), as_format(format)
    spec = SPECS[format]
    if x.ndim < (needed := 1 if spec.block_rows == 1 else 2):
        raise ValueError(f"x needs at least {needed} axes for {format}, but its shape is {x.shape}")
    blocked = _blocked_axes(axis, x.shape)
    rule = checked_rule(spec.scale.rules[0] if scale_rule is None else scale_rule, format)
    refuse_unused_tensor_scale(tensor_scale, format)
    check_tensor_scale(tensor_scale)
    checks.key(key)
    registry.check_known(implementation, "implementation")

    others = [each for each in range(x.ndim) if each not in blocked]
    stacked = others[: blocked[0]] if blocked[-1] < x.ndim - 1 else others[:-1]
    matrices = View.merging(x.shape, [*([each] for each in stacked), others[len(stacked) :], blocked])
    given = None
    if is_given(tensor_scale):
        scale, rows_shape = checks.array(tensor_scale, "tensor_scale"), matrices.shape[:-1] if x.ndim > 1 else ()
        by_row = tuple(x.shape[each] for each in others)
        if scale.ndim == len(by_row) != len(rows_shape) and arguments.broadcasts_to(scale.shape, by_row):
            scale = jnp.broadcast_to(scale, by_row).reshape(rows_shape)
        given = tensor_scale_per_row(scale, rows_shape)
    options = QuantizeOptions(format, -1, rule, isinstance(tensor_scale, str), implementation)
    if x.ndim == 1:
        return bind_quantize(x, given, key, options)
    return quantize_matrices(x, given, key, matrices, options)


def _blocked_axes(axis: Any, shape: tuple[int, ...]) -> list[int]:
    given = [checks.integer(each, "axis") for each in (axis if isinstance(axis, tuple | list) else [axis])]
    if not all(-len(shape) <= each < len(shape) for each in given):
        raise ValueError(f"axis={axis} is out of range for x, whose shape is {shape}")
    axes = [each % len(shape) for each in given]
    if not axes or any(second != first + 1 for first, second in itertools.pairwise(axes)):
        raise ValueError(f"axis={axis} must be one axis of x, or neighbouring ones in order; its shape is {shape}")
    return axes


def checked_rule(scale_rule: str, format: Format) -> str:
    if scale_rule not in (rules := SPECS[format].scale.rules):
        raise ValueError(f"scale_rule={scale_rule!r} does not apply to {format}; use {' or '.join(rules)}")
    return scale_rule


def dequantize(q: Any, dtype: DTypeLike | None = None, *, implementation: str | None = None) -> Any:
    """Returns the values of `q` as a plain array, by default of the dtype that it was made from.

    In that dtype, a value that quantizing rounded up past the largest finite one saturates. `q` may be a pytree, whose
    other leaves and `KVCache`s stay as they are.

    >>> dequantize(quantize(jnp.array([0.9, 2.1, 6.0]), "mxfp4"))
    Array([1., 2., 6.], dtype=float32)
    """
    registry.check_known(implementation, "implementation")
    asked = None if dtype is None else checks.float_dtype(dtype, "dtype")
    if asked is not None and trees.may_stand_in(q):
        return q.astype(asked)
    return trees.map_quantized(lambda q: bind_dequantize(q, asked or q.dtype, implementation), q)


def fake_quantize(x: ArrayLike, format: Format | str, **options: Any) -> jax.Array:
    """Returns `dequantize(quantize(x, format, **options))`, with the gradient passed straight through to `x`.

    >>> jax.value_and_grad(lambda x: fake_quantize(x, "mxfp4").sum())(jnp.array([0.9, 6.0]))
    (Array(7., dtype=float32), Array([1., 1.], dtype=float32))
    """
    x = checks.float_array(x, "x")
    if isinstance(options.get("tensor_scale"), jax.core.Tracer):
        options["tensor_scale"] = lax.stop_gradient(options["tensor_scale"])
    q = quantize(lax.stop_gradient(x), format, **options)
    value = dequantize(q, implementation=options.get("implementation"))
    return _straight_through(*match_varying_axes(x, sharded_as(value, jax.typeof(x))))


def key_for_shard(key: jax.Array, arrays: Any) -> jax.Array:
    """Returns a key of this shard's own inside `shard_map`, so that shards of `arrays` draw different numbers."""
    for axis in sorted(varying_axes(arrays) - varying_axes(key), key=str):
        key = jax.random.fold_in(key, lax.axis_index(axis))
    return key


class QuantizeOptions(NamedTuple):
    format: Format
    axis: int
    rule: str
    scales_each_row: bool  # whether a tensor scale that is not given is taken for each row
    implementation: str | None
    has_square_blocks: bool = False  # whether a scale also spans as many rows as its block is long


@functools.partial(jax.jit, static_argnames="options")
def bind_quantize(
    x: jax.Array, given: jax.Array | None, key: jax.Array | None, options: QuantizeOptions
) -> QuantizedArray:
    """Binds the primitive on checked arguments. `given` is the tensor scale of each row, and a vector is one row."""
    matrices = with_rank(x, max(x.ndim, 2))
    rows = _blocked_last(matrices.shape, options.axis)[:-1]
    seeds = None if key is None else jax.random.bits(key_for_shard(key, x), (*rows, 2), jnp.uint32)
    q = _quantize(matrices, None if given is None else given.reshape(rows), seeds, options=options)
    return q if x.ndim > 1 else jax.tree.map(lambda leaf: leaf[0], q)


@functools.partial(jax.jit, static_argnames=("matrices", "options"))
def quantize_matrices(
    x: jax.Array, given: jax.Array | None, key: jax.Array | None, matrices: View, options: QuantizeOptions
) -> QuantizedArray:
    """Quantizes the view `matrices` of `x` along its last axis, and returns that in the shape of `x`."""
    if _ends_in_rows(matrices.inverse()):  # a kernel reads either way, so XLA need not transpose
        transposed = matrices.transpose([*range(len(matrices.axes) - 2), -1, -2])
        q = bind_quantize(transposed.apply(x), given, key, options._replace(axis=-2))
    else:
        q = bind_quantize(matrices.apply(x), given, key, options)
    return storage.with_view(q, matrices.inverse())


def _ends_in_rows(view: View) -> bool:
    """Tells whether the innermost axis of a view of `[..., rows, length]` runs along the rows."""
    return [factor.axis for factors in view.axes for factor in factors][-1:] == [-2]


def _blocked_last(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape if axis == -1 else (*shape[:-2], shape[-1], shape[-2])


def _batch_shape(x: jax.Array, *others: jax.Array | None) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape[: x.ndim - 2] for leaf in (x, *others) if leaf is not None))


def _quantized_type(x: jax.Array, given: jax.Array | None, seeds: jax.Array | None, options: QuantizeOptions) -> Any:
    shape = _blocked_last((*_batch_shape(x, given, seeds), *x.shape[-2:]), options.axis)
    packed = packed_types(SPECS[options.format].with_scales(x.dtype), shape)
    return storage.wrap(packed, options.format, length=shape[-1], axis=options.axis, dtype=x.dtype)


def _implement_quantize(
    x: jax.Array, *others: jax.Array | None, options: QuantizeOptions, site: Site
) -> QuantizedArray:
    format, axis, rule, scales_each_row, implementation, has_square_blocks = options
    batch = _batch_shape(x, *others)
    x, given, seeds = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape[len(batch) :]), (x, *others))
    backend = choose_converter("quantize", x, format, implementation, site, format=format, axis=axis, rule=rule)
    if seeds is not None and site.shards.axes("length"):
        seeds = elements.seeds_from_column(seeds, site.shards.index("length") * x.shape[axis])
    mesh_axes, tensor_scale = (
        (site.shards.axes("rows"), site.shards.axes("length")),
        "row" if scales_each_row else given,
    )
    return quantize_shard(
        backend, x, format, mesh_axes, axis, tensor_scale, rule=rule, seeds=seeds, has_square_blocks=has_square_blocks
    )


def matrix_names(axis: int) -> str:
    """Returns the names of the last two axes of an array that is blocked along `axis`, for `Axes.of`."""
    return "rows length" if axis == -1 else "length rows"


def _quantize_axes(q: QuantizedArray, *operands: Any, options: QuantizeOptions) -> Axes:
    names, block_rows = matrix_names(q.axis), SPECS[q.format].block_length(1) if options.has_square_blocks else 1
    limits = {"rows": max_shards_for_blocks(storage.shape(q)[-2], block_rows)}
    return Axes.of((operands, (names, "rows", "rows _")), (q, names), "rows length", limits)


_quantize = Operation(
    "quantize",
    _quantized_type,
    _implement_quantize,
    _quantize_axes,
    instead="pass the gradient straight through with fake_quantize",
)


Notes = tuple[tuple[str, str], ...]


@functools.partial(jax.jit, static_argnames=("dtype", "implementation", "notes"))
def bind_dequantize(q: QuantizedArray, dtype: np.dtype, implementation: str | None, notes: Notes = ()) -> jax.Array:
    """Binds the primitive on checked arguments. `explain` shows the `notes`, each a name and a value, in its config."""
    matrices, view = lax.stop_gradient(storage.without_view(q)), storage.view(q)
    if _ends_in_rows(view):
        matrices, view = matrices.mT, view.of_transposed_source()
    values = _dequantize(storage.without_order(matrices), dtype=dtype, implementation=implementation, notes=notes)
    if matrices.order is not None:
        values = take_along(values, jnp.expand_dims(jnp.argsort(matrices.order), -3 - matrices.axis), matrices.axis)
    return view.apply(values)


def _dequantized_type(q: QuantizedArray, dtype: np.dtype, **_: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(q.shape, dtype)


def _implement_dequantize(
    q: QuantizedArray, dtype: np.dtype, implementation: str | None, notes: Notes, site: Site
) -> jax.Array:
    return run_dequantize(choose_converter("dequantize", q, q.format, implementation, site, **dict(notes)), q, dtype)


def matrix_axes(result: Any, q: QuantizedArray, **_: Any) -> Axes:
    """Returns the `Axes` of an operation whose result has the axes of its operand `q`."""
    return Axes.of((q, matrix_names(q.axis)), (result, matrix_names(q.axis)), "rows length")


_dequantize = Operation("dequantize", _dequantized_type, _implement_dequantize, matrix_axes)


@jax.custom_jvp
def _straight_through(x: jax.Array, value: jax.Array) -> jax.Array:
    return value


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))
