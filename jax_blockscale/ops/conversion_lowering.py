"""Quantizes, dequantizes and lays out on a back end's kernels, or for None, in plain JAX."""

import math
from typing import Any

import jax
import numpy as np

from jax_blockscale.array.layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, Conversion
from jax_blockscale.formats import SPECS, Format, Scale
from jax_blockscale.ops.epilogue_lowering import describe
from jax_blockscale.ops.primitive import Site
from jax_blockscale.ops.report import KernelReport
from jax_blockscale.reference import dequantize as reference_dequantize
from jax_blockscale.reference import exact
from jax_blockscale.reference import quantize as reference_quantize


def unpartitioned(op: str, implementation: str | None, site: Site) -> Backend | None:
    backend, reason = registry.choose(implementation, site.platform, site.target)
    if backend is not None and implementation is None and site.is_partitioned:
        # XLA would gather the whole operand onto every device for a kernel, but can partition plain JAX.
        backend, reason = None, f"{op} is partitioned over several devices outside shard_map"
    site.warn_of_fallback(reason)
    return backend


def choose(op: str, operand: Any, implementation: str | None, site: Site, **config: Any) -> Backend | None:
    backend = unpartitioned(op, implementation, site)
    backend = backend if math.prod(operand.shape) else None
    site.report(
        KernelReport(op, backend.name if backend else registry.REFERENCE, (), {"x": describe(operand), **config})
    )
    return backend


def quantize(
    backend: Backend | None,
    x: jax.Array,
    format: Format,
    axis: int = -1,
    rule: str | None = None,
    tensor_scale: jax.Array | str | None = None,
    seeds: jax.Array | None = None,
) -> QuantizedArray:
    """`x` has two axes or more. `tensor_scale` and `seeds` are as the reference takes them."""
    spec, by_rows = SPECS[format], x if axis == -1 else exact.transpose(x)
    rule, (*leading, rows, length) = rule or spec.scale.rules[0], by_rows.shape
    if backend is None:
        packed = reference_quantize.quantize(by_rows, spec, rule, tensor_scale, seeds)
    else:
        conversion = Conversion(spec, x.dtype, math.prod(leading), rows, length, is_transposed=axis == -2)
        inputs = (x, tensor_scale if spec.scale is Scale.E4M3 else None, seeds)
        packed = backend.quantize(conversion, rule, *_with_one_leading_axis(inputs, leading))
        packed = jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), packed)
    return QuantizedArray._wrap(packed, format, length=length, axis=axis, dtype=x.dtype)


def dequantize(backend: Backend | None, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
    """`q` has two axes or more."""
    if backend is None:
        return reference_dequantize.dequantize(q).astype(dtype)
    *leading, rows, length = q._stored_shape
    conversion = Conversion(SPECS[q.format], dtype, math.prod(leading), rows, length, is_transposed=q.axis == -2)
    packed = lay_out(backend, q, None).to_packed()
    return backend.dequantize(conversion, _with_one_leading_axis(packed, leading)).reshape(q.shape)


def lay_out(backend: Backend | None, q: QuantizedArray, layout: Layout | None) -> QuantizedArray:
    """In `layout`, or packed for None."""
    if backend is None or layout == q._layout:
        return q._prepared(layout)
    return q._unprepared(backend.from_tiles)._prepared(layout, backend.to_tiles)


def _with_one_leading_axis(tree: Any, leading: list[int]) -> Any:
    def merged(leaf: Any) -> Any:
        return leaf if isinstance(leaf, str) else leaf.reshape(math.prod(leading), *leaf.shape[len(leading) :])

    return jax.tree.map(merged, tree)
