"""Quantizes, dequantizes and repacks one shard on a back end's kernels. A back end of None stands for plain JAX."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array import prepared, storage
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.packed import Packed, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import is_given
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, QuantizeProblem
from jax_blockscale.formats import SPECS, Format, Spec
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.reference import exact
from jax_blockscale.reference.dequantize import dequantize
from jax_blockscale.reference.quantize import block_maxima, choose_tensor_scale, quantize
from jax_blockscale.sharding.axes import MeshAxes


def choose_backend(op: str, operand: Any, implementation: str | None, site: Site, **config: Any) -> Backend | None:
    """Returns the back end for `op`, or None for the reference or an empty operand, and reports it with `config`."""
    backend, reason = registry.choose(implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    backend = backend if math.prod(operand.shape) else None
    site.report(
        KernelReport(op, backend.name if backend else registry.REFERENCE, (), {"x": describe(operand), **config})
    )
    return backend


def choose_converter(
    op: str, operand: Any, format: Format, /, implementation: str | None, site: Site, **config: Any
) -> Backend | None:
    """Returns the back end that quantizes to `format` or dequantizes from it, as `choose_backend` does."""
    if not SPECS[format].is_integer:
        return choose_backend(op, operand, implementation, site, **config)
    registry.choose(implementation, site.platform, site.target)  # it refuses one that cannot run here
    config.setdefault("reason", "XLA converts the integer formats")
    return choose_backend(op, operand, registry.REFERENCE, site, **config)


def run_quantize(
    backend: Backend | None,
    x: jax.Array,
    format: Format,
    axis: int = -1,
    rule: str | None = None,
    tensor_scale: jax.Array | str | None = None,
    seeds: jax.Array | None = None,
    has_square_blocks: bool = False,
) -> QuantizedArray:
    """Quantizes `x`, which has two axes or more. `tensor_scale` and `seeds` are as the reference takes them."""
    spec, by_rows = SPECS[format], x if axis == -1 else exact.transpose(x)
    spec = dataclasses.replace(spec, block_rows=spec.block_length(1)) if has_square_blocks else spec
    rule, (*leading, rows, length) = rule or spec.scale.rules[0], by_rows.shape
    if backend is None:
        packed = quantize(by_rows, spec, rule, tensor_scale, seeds)
    else:
        problem = QuantizeProblem(spec, x.dtype, math.prod(leading), rows, length, is_transposed=axis == -2)
        inputs = (x, tensor_scale if spec.has_tensor_scale else None, seeds)
        packed = backend.quantize(problem, rule, *_with_one_leading_axis(inputs, leading))
        packed = jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), packed)
    if has_square_blocks:
        packed = packed._replace(scales=scales_by_row(packed.scales, spec.block_rows, rows))
    return storage.wrap(packed, format, length=length, axis=axis, dtype=x.dtype)


def quantize_shard(
    backend: Backend | None,
    x: jax.Array,
    format: Format,
    mesh_axes: tuple[MeshAxes, MeshAxes],
    axis: int = -1,
    tensor_scale: jax.Array | str | None = None,
    **options: Any,
) -> QuantizedArray:
    """Returns this shard of what `run_quantize` gives for the whole array.

    `mesh_axes` are those that shard the rows, and those that shard the blocked axis. Scales that span several shards
    are agreed on by collectives.
    """
    spec, (row_axes, length_axes), by_rows = SPECS[format], mesh_axes, x if axis == -1 else exact.transpose(x)
    if spec.block is None and length_axes:
        packed = _with_whole_rows_scales(backend, by_rows, format, length_axes, **options)
        return storage.wrap(packed, format, length=by_rows.shape[-1], axis=axis, dtype=x.dtype)
    if spec.has_tensor_scale and not is_given(tensor_scale):
        is_by_row = tensor_scale is not None
        if spanned := length_axes if is_by_row else length_axes + row_axes:
            tensor_scale = _shared_tensor_scale(by_rows, spec, is_by_row, spanned)
    return run_quantize(backend, x, format, axis, tensor_scale=tensor_scale, **options)


def _shared_tensor_scale(x: jax.Array, spec: Spec, is_by_row: bool, spanned: MeshAxes) -> jax.Array:
    amax = block_maxima(x, spec)
    largest = jnp.max(amax, axis=-1 if is_by_row else (-2, -1), keepdims=True, initial=0, where=amax < exact.INFINITY)
    largest = jnp.broadcast_to(lax.pmax(largest, spanned), (*x.shape[:-1], 1))
    return choose_tensor_scale(largest, spec.element, "row")


def _with_whole_rows_scales(
    backend: Backend | None, x: jax.Array, format: Format, spanned: MeshAxes, **options: Any
) -> Packed:
    """Quantizes a shard under the scales of the whole rows, by appending each row's largest magnitude to it."""
    bits = exact.to_bits(x)
    largest = lax.pmax((bits & exact.MAGNITUDE).max(axis=-1, keepdims=True), spanned)
    extended = exact.from_bits(jnp.concatenate([bits, largest], axis=-1))
    data, scales, _ = run_quantize(backend, extended, format, **options).to_packed()
    return Packed(data[..., :-1], scales, None)


def run_dequantize(backend: Backend | None, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
    """Dequantizes `q`, which has two axes or more. It saturates in its own dtype only, and overflows in others."""
    limit = float(jnp.finfo(dtype).max) if dtype == q.dtype else math.inf
    if backend is None:
        return dequantize(q, limit).astype(dtype)
    *leading, rows, length = storage.shape(q)
    problem = QuantizeProblem(SPECS[q.format], dtype, math.prod(leading), rows, length, is_transposed=q.axis == -2)
    packed = run_repack(backend, q, None).to_packed()
    return backend.dequantize(problem, _with_one_leading_axis(packed, leading), limit).reshape(q.shape)


def run_repack(
    backend: Backend | None,
    q: QuantizedArray,
    layout: Layout | None,
    num_shards: tuple[int, int] = (1, 1),
    mesh_axes: MeshAxes = (),
) -> QuantizedArray:
    """Returns `q` in `layout`, or packed for None. `prepare_leaves` explains the last two arguments."""
    if layout == storage.layout(q) and num_shards == storage.padded_shards(q):
        return q
    packed = storage.unprepare_local(q, backend.repack_to_packed if backend else prepared.repack_to_packed)
    if layout is None:
        return packed
    return storage.prepare_local(
        packed, layout, num_shards, backend.repack_to_prepared if backend else prepared.repack_to_prepared, mesh_axes
    )


def _with_one_leading_axis(tree: Any, leading: list[int]) -> Any:
    def merged(leaf: Any) -> Any:
        return leaf if isinstance(leaf, str) else leaf.reshape(math.prod(leading), *leaf.shape[len(leading) :])

    return jax.tree.map(merged, tree)
