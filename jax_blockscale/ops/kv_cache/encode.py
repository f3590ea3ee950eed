"""This module stores tokens without a kernel of its own: it encodes them by `quantize`, and scatters each leaf."""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.packed import pad_to, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.core.per_shard import per_shard
from jax_blockscale.ops.kv_cache.scatter import write_tokens
from jax_blockscale.ops.quantize.api import quantize
from jax_blockscale.problems.attention import KVArray, locate
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards

Tokens = tuple[jax.Array, jax.Array]  # new rows for a cache's two arrays, each [batch, T, heads, the array's channels]


class Places(NamedTuple):
    """`Places` says where each of `[batch, T]` tokens goes."""

    slots: jax.Array
    is_stored: jax.Array
    page_table: jax.Array | None


def stored_format(format: Format, width: int) -> Format:
    """Returns the format in which a cache stores `format`, for heads of `width` channels.

    The stored format has the same values, but each head of a token has scales of its own and no unused codes.
    """
    spec = SPECS[format]
    if not spec.has_float_scales:
        return format
    return Format.FP8_ROW if spec.blocks(width) == 1 else Format.FP8_1X128


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(operation: str, tokens: Any) -> Any:
    """Returns the tokens unchanged, but raises `TypeError` if they are differentiated."""
    return tokens


@without_derivative.defjvp
def _refuse_derivative(operation: str, *_: Any) -> NoReturn:
    raise TypeError(f"{operation} cannot be differentiated; use dot_product_attention, with fake_quantize, instead")


def as_rows(arrays: tuple[KVArray, KVArray], key: jax.Array, value: jax.Array | None, value_size: int) -> Tokens:
    """Returns keys and values padded to the widths of the two arrays. Without a `value`, the keys are latent."""
    if value is None:
        value, key = jnp.split(key, [value_size], axis=-1)
    return pad_to(key, arrays[0].shape[-1]), pad_to(value, arrays[1].shape[-1])


def with_tokens(
    arrays: tuple[KVArray, KVArray], tokens: Tokens, places: Places, format: Format | None, implementation: str | None
) -> tuple[KVArray, KVArray]:
    """Returns the keys and the values with the tokens in their places. The batch and the heads may be sharded."""

    def written(old: jax.Array, new: jax.Array) -> jax.Array:
        batch, channels = batch_name(places.page_table), " _" * (old.ndim - 3)
        operands, names = (old, new, *places), (f"{batch} g _{channels}", f"{batch} _ g{channels}", *[f"{batch} _"] * 3)
        return per_shard(_write, operands, old, Axes.of((operands, names), (old, names[0]), "b g"))

    def stored(kv: KVArray, x: jax.Array) -> Any:
        new = _encoded(x, format if isinstance(kv, QuantizedArray) else None, kv.dtype, implementation)
        return jax.tree.unflatten(jax.tree.structure(kv), map(written, jax.tree.leaves(kv), new))

    return stored(arrays[0], tokens[0]), stored(arrays[1], tokens[1])


def batch_name(page_table: jax.Array | None) -> str:
    """Returns the name of the batch axis for sharding, or "_" if the cache is paged.

    Every shard of a paged cache's batch has the whole pool of pages, and so must write all the sequences' tokens.
    """
    return "b" if page_table is None else "_"


def _write(
    _: Shards, old: jax.Array, new: jax.Array, slots: jax.Array, is_stored: jax.Array, page_table: jax.Array | None
) -> jax.Array:
    pages, page_size = len(old), old.shape[2]
    page, slot = locate(page_table, slots, pages, page_size)
    return write_tokens(old, new, jnp.where(is_stored, page, pages), slot)


def _encoded(x: jax.Array, format: Format | None, dtype: np.dtype, implementation: str | None) -> list[jax.Array]:
    """Returns the leaves of `x` in the stored format."""
    if format is None:
        return [_narrowed(x, dtype)]
    spec = SPECS[format]
    tensor_scale = spec.activation_tensor_scale
    data, scales, row_scales = quantize(x, format, tensor_scale=tensor_scale, implementation=implementation).to_packed()
    if stored_format(format, x.shape[-1]) is Format.FP8_ROW:
        data = data[..., : x.shape[-1]]
    return jax.tree.leaves((data, scales_by_row(scales, spec.block_rows, x.shape[-2]), row_scales))


def _narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns `x` in `dtype`. A finite value that is too large for it becomes its largest."""
    if x.dtype == dtype or dtype == jnp.float32:
        return x.astype(dtype)
    exact, largest = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    is_too_large = jnp.isfinite(exact) & (jnp.abs(exact) > largest)
    return jnp.where(is_too_large, jnp.copysign(largest, exact), exact).astype(dtype)
