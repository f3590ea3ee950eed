"""Joins the outputs of several weights into those of one, and takes them apart again."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs


@dataclasses.dataclass(frozen=True)
class Columns:
    """`Columns` says how parts lie along the last axis: side by side, or two in turn, as `jbs.swiglu` takes them."""

    widths: tuple[int, ...]
    interleaved: bool = False

    @functools.partial(jax.jit, static_argnums=0)
    def join(self, parts: Sequence[Any]) -> Any:
        """Joins weights, biases or results, plain or quantized."""
        if isinstance(parts[0], jbs.QuantizedArray):
            return jbs.interleave(*parts) if self.interleaved else jbs.concatenate(parts, axis=-1)
        if self.interleaved:
            return jax.lax.collapse(jnp.stack(parts, axis=-1), -2)
        return jnp.concatenate(parts, axis=-1)

    def split(self, joined: Any) -> list[Any]:
        if self.interleaved:
            return [joined[..., 0::2], joined[..., 1::2]]
        edges = itertools.accumulate(self.widths, initial=0)
        return [joined[..., start:stop] for start, stop in itertools.pairwise(edges)]
