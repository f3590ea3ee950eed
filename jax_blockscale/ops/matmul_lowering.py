"""Reduces any matmul to the one that kernels run: plain `[B or 1, M, K]` by prepared `[B, K, N]`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, MatmulOptions, MatmulProblem
from jax_blockscale.ops.primitive import Site
from jax_blockscale.ops.report import KernelReport
from jax_blockscale.reference import matmul as reference
from jax_blockscale.reference.dequantize import factor, factored_dtype

Operand = jax.Array | QuantizedArray


def check_named(x: Operand, w: Operand, options: MatmulOptions) -> None:
    """Raises, while tracing, if the named implementation has no kernel for these operands."""
    backend = registry.BACKENDS.get(options.implementation or "")
    if backend is not None and (reason := _refusal(backend, x, w, options)):
        raise ValueError(f"implementation={backend.name!r} cannot run this matmul: {reason}")


def implement(x: Operand, w: Operand, bias: jax.Array | None, options: MatmulOptions, site: Site) -> jax.Array:
    """The operands have one rank, and `bias` broadcasts with their product."""
    backend = _choose(x, w, options, site)
    if backend is None:
        return _finish(reference.matmul(x, w), bias, options)
    if isinstance(w, QuantizedArray) and not isinstance(x, QuantizedArray) and _is_per_channel(bias, w):
        return _run_kernel(backend, x, w, bias, options, site)

    wide = dataclasses.replace(options, out_dtype=np.dtype(np.float32))
    if not isinstance(w, QuantizedArray):
        assert isinstance(x, QuantizedArray)
        return _finish(_run_kernel(backend, w.mT, x.mT, None, wide, site).mT, bias, options)
    values, scale = factor(x) if isinstance(x, QuantizedArray) else (x, 1.0)
    return _finish(_run_kernel(backend, values, w, None, wide, site) * scale, bias, options)


def _choose(x: Operand, w: Operand, options: MatmulOptions, site: Site) -> Backend | None:
    """The back end whose kernel runs this product, or None for the reference."""
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if backend is not None and (reason := _refusal(backend, x, w, options)):
        backend = None
    is_packed = isinstance(x, QuantizedArray) or isinstance(w, QuantizedArray)
    if reason and is_packed and site.observe is None:
        registry.warn_of_fallback(reason)
    if 0 in (*x.shape, *w.shape):
        backend, reason = None, "an operand is empty"
    if backend is None:
        config = {"x": _describe(x), "w": _describe(w)} | ({"reason": reason} if reason else {})
        site.report(KernelReport("matmul", registry.REFERENCE, (), config))
    return backend


def _refusal(backend: Backend, x: Operand, w: Operand, options: MatmulOptions) -> str | None:
    activations, weight = (x, w) if isinstance(w, QuantizedArray) else (w, x)
    if not isinstance(weight, QuantizedArray):
        return "neither operand is quantized"
    dtype = factored_dtype(activations.format) if isinstance(activations, QuantizedArray) else activations.dtype
    return backend.refusal(dtype, weight.format, options)


def _is_per_channel(bias: jax.Array | None, w: QuantizedArray) -> bool:
    """Whether `bias` varies only where the weight does."""
    return bias is None or all(n in (1, m) for n, m in zip(bias.shape, (*w.shape[:-2], 1, w.shape[-1]), strict=True))


def _run_kernel(
    backend: Backend, x: jax.Array, w: QuantizedArray, bias: jax.Array | None, options: MatmulOptions, site: Site
) -> jax.Array:
    """Batch axes that share a weight become more rows of `x`, so the weight is neither copied nor moved."""
    *w_batch, k, n = w.shape
    own = [axis for axis, size in enumerate(w_batch) if size != 1]
    order = [*own, *(axis for axis in range(x.ndim) if axis not in own)]
    own_shape = tuple(w_batch[axis] for axis in own)
    batch = math.prod(own_shape)

    arranged = x.transpose(order)
    rows_shape = arranged.shape[len(own) : -1]
    if math.prod(arranged.shape[: len(own)]) != 1:
        arranged = jnp.broadcast_to(arranged, (*own_shape, *rows_shape, k))
    arranged = arranged.reshape(-1, math.prod(rows_shape), k)
    weight = jax.tree.map(lambda leaf: leaf.reshape(batch, *leaf.shape[len(w_batch) :]), w)
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*w_batch, 1, n)).reshape(batch, n)

    bias_dtype = None if bias is None else bias.dtype
    problem = MatmulProblem(w.format, batch, arranged.shape[1], n, k, arranged.shape[0] > 1, bias_dtype, options)
    kernel = backend.matmul(problem)
    config = {"x": _describe(x), "w": _describe(w), "prepared": w._is_prepared, **kernel.config}
    site.report(KernelReport("matmul", backend.name, () if bias is None else ("bias",), config))
    out = kernel(arranged, weight._to_tiled(), bias)
    return out.reshape(*own_shape, *rows_shape, n).transpose(np.argsort(order))


def _finish(sums: jax.Array, bias: jax.Array | None, options: MatmulOptions) -> jax.Array:
    return (sums if bias is None else sums + bias.astype(jnp.float32)).astype(options.out_dtype)


def _describe(operand: Any) -> str:
    kind = operand.format if isinstance(operand, QuantizedArray) else operand.dtype
    return f"{kind}[{','.join(map(str, operand.shape))}]"
