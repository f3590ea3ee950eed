"""Turns a checkpoint's tensors into layers."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jax_blockscale as jbs
from jax_blockscale.nnx import Linear


@dataclasses.dataclass(frozen=True)
class Weights:
    """`Weights` hands out a checkpoint's tensors, and builds layers from them.

    Each tensor is removed as it is taken, so a weight and its prepared copy are both in memory only briefly.
    """

    tensors: MutableMapping[str, Any]
    format: str | None = None  # the format for the layers' matrices that the checkpoint has not quantized
    input_format: str | None = None
    dtype: DTypeLike = jnp.bfloat16  # the dtype of the matmuls' inputs
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"the checkpoint has no {self.prefix + name}")
        return self.tensors.pop(self.prefix + name)

    def matrix(self, name: str) -> Any:
        """Takes a `[..., N, K]` matrix. Each is quantized before any are joined, and so has its own tensor scale."""
        weight = self.take(name)
        if isinstance(weight, jbs.QuantizedArray):
            return weight
        return weight.astype(self.dtype) if self.format is None else jbs.quantize(weight, self.format)

    def linear(self, *names: str, interleaved: bool = False, out_dtype: DTypeLike = jnp.float32) -> Linear:
        """Returns one layer for all of `names`, with their outputs side by side or else interleaved."""
        join = _interleave if interleaved else _concatenate
        kernel = join([self.matrix(f"{name}.weight") for name in names]).T
        bias = join([self.take(f"{name}.bias") for name in names]) if f"{names[0]}.bias" in self else None
        return Linear.from_weights(
            kernel, bias, input_format=self.input_format, dtype=self.dtype, preferred_element_type=out_dtype
        )

    def plain(self) -> "Weights":
        """Returns a view that quantizes nothing, for the layers that are too sensitive."""
        return dataclasses.replace(self, format=None, input_format=None)


def _concatenate(parts: list[Any]) -> Any:
    return jbs.concatenate(parts) if isinstance(parts[0], jbs.QuantizedArray) else jnp.concatenate(parts)


def _interleave(parts: list[Any]) -> Any:
    if isinstance(parts[0], jbs.QuantizedArray):
        return jbs.interleave(*parts)
    return jax.lax.collapse(jnp.stack(parts, axis=1), 0, 2)
