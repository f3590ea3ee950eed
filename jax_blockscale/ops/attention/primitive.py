"""This module has the attention primitive, and its lowering to a back end."""

from typing import Any

import jax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, Unsupported
from jax_blockscale.ops.attention.batching import mapped_shape, with_one_batch_axis
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.quantize.lowering import run_repack
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, key_count
from jax_blockscale.reference.attention import attend as reference
from jax_blockscale.reference.attention.outliers import with_outlier_recompute


def output_type(*fields: Any, options: AttentionOptions) -> Any:
    operands = AttentionOperands(*fields)
    shape = (*mapped_shape(operands), *operands.query.shape[-4:-1], options.value_size)
    return AttentionOutput._make(
        (jax.ShapeDtypeStruct(shape, operands.query.dtype), jax.ShapeDtypeStruct(shape[:-1], "float32"))
    )


def _with_packed_kv(backend: Backend, operands: AttentionOperands) -> AttentionOperands:
    key, value = (
        run_repack(backend, kv, None) if isinstance(kv, QuantizedArray) else kv for kv in (operands.key, operands.value)
    )
    return operands._replace(key=key, value=value)


def _implement(*fields: Any, options: AttentionOptions, site: Site) -> AttentionOutput:
    """Lowers the primitive to a back end's kernel or to the reference, and reports which it chose."""
    operands = with_one_batch_axis(AttentionOperands(*fields))
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    if not operands.query.size or not key_count(operands, options):
        backend, reason = None, "an operand is empty"
    kernel = None if backend is None else backend.plan_attention(_with_packed_kv(backend, operands), options)
    if isinstance(kernel, Unsupported):
        site.refuse_or_warn(options.implementation, kernel.reason)
        reason, kernel = kernel.reason, None

    config = {name: describe(getattr(operands, name)) for name in ("query", "key", "value")}
    config["compute"] = "fp8" if options.is_fp8 else "default"
    if backend is None or kernel is None:
        site.report(KernelReport("attention", registry.REFERENCE, (), config | ({"reason": reason} if reason else {})))
        output = with_outlier_recompute(reference.attend, operands, options)
    else:
        site.report(KernelReport("attention", backend.name, (), {**config, **kernel.config}))
        output = kernel()
    types = output_type(*fields, options=options)
    return jax.tree.map(lambda result, type: result.reshape(type.shape), output, types)


attention = Operation("attention", output_type, _implement)
