"""This module adapts `dot_product_attention` to the conventions of Flax's attention layers."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.ops.attention.api import dot_product_attention

_OPTIONS = [
    name
    for name, parameter in inspect.signature(dot_product_attention).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "return_residual"
]


def make_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """Returns `dot_product_attention` with these `options`, for the `attention_fn=` of Flax's NNX or Linen layers.

    The kernels never hold the attention weights, so dropout on them and `sow_weights` raise `ValueError`.

    One query with a mask over several keys is taken for a step of decoding. That is causal at the query's true
    position, and options that would need to know the position, such as a window, raise `ValueError`.

    >>> attention_fn = make_attention_fn(is_causal=True)
    >>> attention_fn(jnp.zeros((2, 1, 1)), jnp.zeros((2, 1, 1)), jnp.array([[[2.0]], [[4.0]]]))[:, 0, 0]
    Array([2., 3.], dtype=float32)
    """
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"{', '.join(unknown)} is no option of make_attention_fn; it takes {', '.join(_OPTIONS)}")

    # Linen passes only the keywords that the signature names.
    def attention_fn(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        is_causal: bool = False,
    ) -> jax.Array:
        if dropout_rate > 0 and not deterministic:
            raise ValueError(f"dropout_rate={dropout_rate} needs the attention weights; set it to 0, or deterministic")
        if module is not None:
            raise ValueError("sow_weights needs the attention weights, which the kernels never hold")
        chosen = {**options, "is_causal": is_causal or options.get("is_causal", False)}
        if chosen.get("precision") is None:
            chosen["precision"] = precision
        if mask is not None and query.shape[-3] == 1 < key.shape[-3]:
            chosen = _for_decoding(chosen)
        return attend_as_flax(query, key, value, bias, mask, dtype, **chosen)

    return attention_fn


def attend_as_flax(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    dtype: Any = None,
    **options: Any,
) -> jax.Array:
    """Returns `dot_product_attention` of operands that have Flax's batch axes, promotion and masks."""
    dtype = dtype or jnp.result_type(query, key, value)
    # Flax's masks are ones and zeros of any dtype.
    operands = (query.astype(dtype), key.astype(dtype), value.astype(dtype), bias, mask if mask is None else mask != 0)
    if query.ndim > 4:
        operands = jax.tree.map(lambda x: _with_one_batch_axis(x, query.shape[:-3]), operands)
    return dot_product_attention(*operands, **options).reshape(*query.shape[:-1], value.shape[-1])


def _for_decoding(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options for a step of Flax's decoding, whose mask over the whole cache is causal already.

    Flax does not pass the query's position. The mask's last key is no sure sign of it, as the caller's mask may hide
    the query's own.
    """
    needing_position = [name for name in ("local_window_size", "query_seq_lengths") if options.get(name) is not None]
    if not isinstance(options.get("segment_ids"), tuple | list | None):  # a pair gives the query's own
        needing_position.append("segment_ids")
    if needing_position:
        raise ValueError(
            f"{needing_position[0]} needs the query's position, which Flax's layers do not pass while they decode; put "
            "it in the mask of each step, or decode with jax_blockscale.nnx.MultiHeadAttention"
        )
    return options | {"is_causal": False}


def _with_one_batch_axis(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Collapses the batch axes of `x` into one, which has size 1 if the whole batch shares `x`."""
    x = lax.broadcast_to_rank(x, len(batch) + 3)
    is_shared = all(size == 1 for size in x.shape[:-3])
    return lax.collapse(x if is_shared else jnp.broadcast_to(x, (*batch, *x.shape[-3:])), 0, len(batch))
