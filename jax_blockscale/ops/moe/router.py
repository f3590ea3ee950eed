"""Defines `Router`, with which `moe` chooses each token's experts itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.call import known_as
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.reference.routing import TopK


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weight", "bias"], meta_fields=["top_k", "normalize"])
@dataclasses.dataclass(frozen=True, eq=False)
class Router:
    """A `Router` sends each token to the `top_k` experts with the highest float32 logits, `x @ weight + bias`.

    Attributes:
        weight: `[K, E]`, plain or quantized, for all experts and not only the local ones.
        top_k: how many experts each token gets. Among equal logits, the first experts win.
        bias: `[E]`.
        normalize: the experts' weights are a softmax over the chosen logits, and so sum to 1. Otherwise they are the
            chosen probabilities of a softmax over all.

    >>> Router(jnp.array([[0.0, 3.0, 3.0]]), top_k=2)(jnp.ones(1))
    (Array([1, 2], dtype=int32), Array([0.5, 0.5], dtype=float32))
    """

    weight: ArrayLike | QuantizedArray
    top_k: int
    bias: ArrayLike | None = None
    normalize: bool = True

    def __call__(
        self, x: ArrayLike, *, precision: PrecisionLike = None, implementation: str | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the `expert_ids` and the `expert_weights` of `[..., K]` tokens."""
        weight = arguments.operand(self.weight, "the router's weight", contracted=-2)
        if weight.ndim != 2:
            raise ValueError(f"the router's weight must be [K, E], but its shape is {weight.shape}")
        if not 1 <= (top_k := checks.integer(self.top_k, "top_k")) <= weight.shape[1]:
            raise ValueError(f"top_k={top_k} must be from 1 to the router's {weight.shape[1]} experts")
        # A named back end may have no kernel for a plain weight.
        implementation = implementation if isinstance(weight, QuantizedArray) or implementation == "reference" else None
        logits = matmul(
            x, weight, bias=self.bias, out_dtype=jnp.float32, precision=precision, implementation=implementation
        )
        choice = TopK(top_k, bool(self.normalize))
        ids, weights = known_as(choice, choice, logits)
        return ids, weights
