"""This module has the attention primitive, and its lowering to a back end."""

from typing import Any

import jax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.backends.interface import Backend, Unsupported
from jax_blockscale.fusion.graph import Value
from jax_blockscale.ops.attention.batching import mapped_shape, with_one_batch_axis
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.overlap.fusers import FUSERS, Fused, Surroundings
from jax_blockscale.ops.quantize.lowering import run_repack
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, key_count
from jax_blockscale.reference.attention import attend as reference
from jax_blockscale.reference.attention.outliers import with_outlier_recompute
from jax_blockscale.reference.attention.rotation import Rotation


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


def _implement(*fields: Any, options: AttentionOptions, site: Site, gain: jax.Array | None = None) -> AttentionOutput:
    """Lowers the primitive to a back end's kernel or to the reference, and reports which it chose.

    With a `gain`, the queries are still to be conditioned.
    """
    operands = with_one_batch_axis(AttentionOperands(*fields))
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    if not operands.query.size or not key_count(operands, options):
        backend, reason = None, "an operand is empty"
    if gain is None:
        kernel = None if backend is None else backend.plan_attention(_with_packed_kv(backend, operands), options)
    else:
        kernel = (
            backend.plan_rotating_attention(operands, options, gain) if isinstance(backend, FusingBackend) else None
        )
        if kernel is None or isinstance(kernel, Unsupported):
            return _implement(Rotation(divides=False)(fields[0], gain), *fields[1:], options=options, site=site)
    if isinstance(kernel, Unsupported):
        site.refuse_or_warn(options.implementation, kernel.reason)
        reason, kernel = kernel.reason, None

    config = {name: describe(getattr(operands, name)) for name in ("query", "key", "value")}
    config["compute"] = "fp8" if options.is_fp8 else "default"
    if backend is None or kernel is None:
        site.report(KernelReport("attention", registry.REFERENCE, (), config | ({"reason": reason} if reason else {})))
        output = with_outlier_recompute(reference.attend, operands, options)
    else:
        site.report(
            KernelReport("attention", backend.name, ("conditioning",) * (gain is not None), {**config, **kernel.config})
        )
        output = kernel()
    types = output_type(*fields, options=options)
    return jax.tree.map(lambda result, type: result.reshape(type.shape), output, types)


def _fuse(surroundings: Surroundings, query: Value, key: Any, *others: Any, options: AttentionOptions) -> Fused | None:
    """Lets the kernel condition a cache's queries."""
    found = surroundings.before_rotation(query, False, jax.tree.leaves(key)[0].shape[1]) if options.is_cache else None
    return Fused(_implement_rotating, (found[1], found[0], key, *others)) if found else None


def _implement_rotating(gain: jax.Array, *fields: Any, options: AttentionOptions, site: Site) -> AttentionOutput:
    return _implement(*fields, options=options, site=site, gain=gain)


attention = Operation("attention", output_type, _implement)
FUSERS[attention.primitive] = _fuse
