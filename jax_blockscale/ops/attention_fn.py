"""`make_attention_fn`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.ops import arguments
from jax_blockscale.ops.attention import dot_product_attention

_OPTIONS = [
    name
    for name, parameter in inspect.signature(dot_product_attention).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "return_residual"
]


def make_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """`dot_product_attention` with these `options`, for the `attention_fn=` of Flax's own layers, NNX or Linen.

    The kernels never hold the attention weights, so dropout on them and `sow_weights` raise `ValueError`.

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
        if arguments.one_precision(precision) == "highest":
            chosen.setdefault("implementation", "reference")  # GPU kernels round float32 operands
        dtype = dtype or jnp.result_type(query, key, value)
        # Flax's masks are ones and zeros of any dtype.
        operands = (
            query.astype(dtype),
            key.astype(dtype),
            value.astype(dtype),
            bias,
            mask if mask is None else mask != 0,
        )
        if query.ndim > 4:
            operands = jax.tree.map(lambda x: _with_one_batch_axis(x, query.shape[:-3]), operands)
        return dot_product_attention(*operands, **chosen).reshape(query.shape)

    return attention_fn


def _with_one_batch_axis(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    x = lax.broadcast_to_rank(x, len(batch) + 3)
    is_shared = all(size == 1 for size in x.shape[:-3])
    return lax.collapse(x if is_shared else jnp.broadcast_to(x, (*batch, *x.shape[-3:])), 0, len(batch))
