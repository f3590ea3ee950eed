"""Defines `Table`, for the matrices that a format's name leaves plain: embeddings, heads and routers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.weights import Original, Weights, format_of, plain


class Table(nnx.Module):
    """A `Table` holds a row for each token or expert, whole on every device. It looks rows up, or scores them."""

    def __init__(self, weights: Weights, name: str, rows: int, width: int, dtype: Any = None) -> None:
        (matrix,) = weights.matrices({f"{name}.weight": (rows, width)}, is_sensitive=True)
        if dtype is not None and not format_of(matrix):
            weights = dataclasses.replace(weights, dtype=np.dtype(dtype))
        weights = dataclasses.replace(weights, input_format=None)
        self.rows = weights.kernel(matrix, tensor=f"{weights.path}{name}.weight")
        self.dtype, self.precision = weights.dtype, weights.precision

    def originals(self, weights: Weights) -> Iterator[Original]:
        """Yields the rows as they were, if loading has quantized them. `weights` must quantize nothing."""
        if weights.has_quantized(name := self.rows.get_metadata("tensor")):
            (matrix,) = weights.matrices({name: self.rows.shape})
            yield weights.root + name.removesuffix(".weight"), self.rows, plain(matrix)

    def lookup(self, ids: jax.Array) -> jax.Array:
        """Returns float32 rows. An id that is out of range gives NaN."""
        rows = self.rows.get_value()
        return jbs.take(rows, jnp.where(ids < 0, len(rows), ids)).astype(jnp.float32)

    def scores(self, x: jax.Array) -> jax.Array:
        """Returns the float32 product of `x` with each row."""
        rows = self.rows.get_value()
        return jbs.matmul(x.astype(self.dtype), rows.mT, out_dtype=jnp.float32, precision=self.precision)
