"""This module calls the threaded attention kernel of cc/cpu/kernels/attention.h."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.packed import scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import native
from jax_blockscale.formats import SPECS
from jax_blockscale.problems.attention import (
    AttentionOperands,
    AttentionOptions,
    AttentionOutput,
    KVArray,
    KVView,
    kv_heads,
)
from jax_blockscale.reference.attention.attend import float_operands
from jax_blockscale.reference.attention.outliers import with_outlier_recompute


@dataclasses.dataclass(frozen=True)
class CpuAttention:
    """`CpuAttention` is a planned attention call on the CPU. Calling it emits the FFI call."""

    operands: AttentionOperands
    options: AttentionOptions

    @property
    def config(self) -> Mapping[str, Any]:
        return {"level": native.cpu_isa()}

    def __call__(self) -> AttentionOutput:
        return with_outlier_recompute(_attend, self.operands, self.options)


def _attend(operands: AttentionOperands, options: AttentionOptions) -> AttentionOutput:
    shape, dtype = (*operands.query.shape[:-1], options.value_size), operands.query.dtype
    view = KVView.of(operands, options)
    if options.is_fp8:  # XLA quantizes the operands, and the kernel quantizes the probabilities
        query, key, value = float_operands(operands, options, view)
        operands = operands._replace(query=query, key=key, value=value)
        view = KVView.of(operands, options)

    (key_format, keys), (value_format, values) = _described(operands.key), _described(operands.value)
    results = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)
    page_size = operands.key.shape[2 if options.is_cache else 1]
    out, log_sum_exp = jax.ffi.ffi_call(native.CPU_ATTENTION, results)(
        operands.query.astype(jnp.float32),
        *(native.or_empty(x, jnp.int32, rank=2) for x in (view.pages, view.slots, view.starts, view.ends)),
        *(native.or_empty(x, jnp.int32, rank=2) for x in (operands.query_segments, operands.key_segments)),
        native.or_empty(operands.bias, jnp.float32, rank=4),
        native.or_empty(None if operands.sinks is None else operands.sinks[..., None, None], jnp.float32, rank=4),
        native.or_empty(operands.mask, bool, rank=4),
        *keys,
        *values,
        store=np.array([len(operands.key), kv_heads(operands, options), page_size, options.is_latent], np.int64),
        key_format=key_format,
        value_format=value_format,
        scale=np.float32(options.scale),
        soft_cap=np.float32(options.soft_cap or 0),
        is_head_major=options.is_cache,
        rounds_probabilities=options.is_fp8,
    )
    return view.poison(AttentionOutput(out.astype(dtype), log_sum_exp))


def _described(kv: KVArray) -> tuple[np.ndarray, list[jax.Array]]:
    """Returns the format attribute and the three operands that `Describe` in cc/cpu/ffi/attention.cc takes."""
    if not isinstance(kv, QuantizedArray):
        # The kernel needs only the rows. With axes of size one, jax 0.10 would copy a reshaped bfloat16 array.
        return np.zeros(1, np.int32), [kv.reshape(-1, kv.shape[-1]), *[native.or_empty(None, jnp.float32)] * 2]
    spec, (data, scales, tensor_scale) = SPECS[kv.format], kv.to_packed()
    format = np.array([spec.block_length(kv.shape[-1]), spec.scale.number, *spec.element.fields.values()], np.int32)
    scales = scales_by_row(scales, spec.block_rows, kv.shape[-2])
    return format, [data, scales, native.or_empty(tensor_scale, jnp.float32)]
