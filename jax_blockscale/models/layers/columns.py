"""Joins the outputs of several weights into those of one, and takes them apart again."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs


@dataclasses.dataclass(frozen=True)
class Columns:
    """`Columns` says how parts lie along the last axis: side by side, or two in turn, as `jbs.swiglu` takes them."""

    widths: tuple[int, ...]
    interleaved: bool = False
    # In the first two parts, each head of this size has its halves interleaved, so that RoPE's pairs are neighbours.
    paired_heads: int | None = None

    @functools.partial(jax.jit, static_argnums=0)
    def join(self, parts: Sequence[Any]) -> Any:
        """Joins weights, biases or results, plain or quantized."""
        if self.paired_heads:
            parts = [*(in_pairs(part, self.paired_heads) for part in parts[:2]), *parts[2:]]
        if isinstance(parts[0], jbs.QuantizedArray):
            return jbs.interleave(*parts) if self.interleaved else jbs.concatenate(parts, axis=-1)
        if self.interleaved:
            return jax.lax.collapse(jnp.stack(parts, axis=-1), -2)
        return jnp.concatenate(parts, axis=-1)

    def split(self, joined: Any) -> list[Any]:
        if self.interleaved:
            return [joined[..., 0::2], joined[..., 1::2]]
        edges = itertools.accumulate(self.widths, initial=0)
        parts = [joined[..., start:stop] for start, stop in itertools.pairwise(edges)]
        if self.paired_heads:
            parts[:2] = (in_halves(part, self.paired_heads) for part in parts[:2])
        return parts


def in_pairs(x: Any, size: int) -> Any:
    """Moves channel i + size / 2 of each head next to channel i."""
    return x[..., np.arange(x.shape[-1]).reshape(-1, 2, size // 2).mT.ravel()]


def in_halves(x: Any, size: int) -> Any:
    """Undoes `in_pairs`."""
    return x[..., np.arange(x.shape[-1]).reshape(-1, size // 2, 2).mT.ravel()]
