"""This module supports `jax.export`: it permits the custom calls, and serializes the package's pytrees."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.padding import ShardPadding
from jax_blockscale.array.quantized import Metadata, QuantizedArray
from jax_blockscale.array.reordered import ReorderedArray
from jax_blockscale.array.view import Factor, View
from jax_blockscale.backends import native
from jax_blockscale.formats import Format
from jax_blockscale.ops.kv_cache.cache import KVCache
from jax_blockscale.ops.kv_cache.conditioning import KeyConditioning
from jax_blockscale.ops.kv_cache.pool import KVPool

_FLOAT16_SCALES = "/float16"  # follows the name of an integer format that has such scales


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` with which `jax.export.export` accepts this package's kernels.

    Whoever runs the result must import `jax_blockscale`. A kernel's name carries the version of its interface, so a
    program is never run by a kernel that would misread it.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> x, w = jnp.ones((1, 32)), jbs.quantize(jnp.ones((32, 1)), "mxfp4", axis=0)
    >>> exported = jax.export.export(jax.jit(jbs.matmul), disabled_checks=export_checks())(x, w)
    >>> jax.export.deserialize(exported.serialize()).call(x, w)
    Array([[32.]], dtype=float32)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in native.TARGETS]


def _serialize_array(metadata: Metadata) -> bytes:
    layout = metadata.layout and [metadata.layout, prepared.VERSION]
    fields = [
        f"{metadata.format}{_FLOAT16_SCALES * metadata.has_float16_scales}",
        metadata.axis,
        metadata.dtype.name,
        metadata.row_padding,
        metadata.length_padding,
        layout,
    ]
    view = [] if metadata.view is None else [metadata.view.axes, metadata.view.source_rank]
    return json.dumps(fields + view).encode()


def _deserialize_array(data: bytes) -> Metadata:
    name, axis, dtype, rows, length, layout, *view = json.loads(data)
    if layout and layout[1] != prepared.VERSION:
        raise ValueError(
            f"this program takes arrays prepared in layout {layout[1]}, not {prepared.VERSION}; export it again"
        )
    paddings, layout = (ShardPadding(*rows), ShardPadding(*length)), layout and Layout(layout[0])
    format, has_float16_scales = Format(name.removesuffix(_FLOAT16_SCALES)), name.endswith(_FLOAT16_SCALES)
    return Metadata(
        format, axis, np.dtype(dtype), *paddings, layout, _view(*view) if view else None, has_float16_scales
    )


def _view(axes: list[list[list[int]]], source_rank: int) -> View:
    return View(tuple(tuple(Factor(*factor) for factor in factors) for factors in axes), source_rank)


def _deserialize_pool(data: bytes) -> tuple[Any, ...]:
    format, *sizes = json.loads(data)
    return format and Format(format), *sizes


def _deserialize_cache(data: bytes) -> tuple[Any, ...]:
    format, capacity, head_dim, window, *later = _deserialize_pool(data)
    defaults = None, head_dim, False  # for num_pages, value_dim and latent, which earlier versions did not write
    return format, capacity, head_dim, window, *later, *defaults[len(later) :]


def _register(cls: type, deserialize: Callable[[bytes], tuple[Any, ...]]) -> None:
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_blockscale.{cls.__name__}.v1",
        serialize_auxdata=lambda fields: json.dumps(fields).encode(),
        deserialize_auxdata=deserialize,
        from_children=getattr(cls, "tree_unflatten", lambda _, children: cls(*children)),
    )


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_blockscale.QuantizedArray.v1",
    serialize_auxdata=_serialize_array,
    deserialize_auxdata=_deserialize_array,
)
_register(ReorderedArray, lambda _: ())
_register(KVCache, _deserialize_cache)
_register(KVPool, _deserialize_pool)
_register(KeyConditioning, lambda _: ())
