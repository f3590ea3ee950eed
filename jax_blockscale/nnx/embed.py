"""Defines what Flax's `Embed` becomes in `quantize_model`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AxisType

from jax_blockscale import flax_common
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.ops.quantize.take import take
from jax_blockscale.sharding.types import mesh_of, sizes_of


class Embed(Layer, nnx.Embed):
    """`Embed` is Flax's layer of that name, on `take` and `matmul`. Its one array is the `[D, V]` kernel of a head."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError("Input type must be an integer or unsigned integer.")
        table = self.embedding.get_value().mT
        if self.num_embeddings == 1:  # Flax then ignores the indices' values
            (row,) = self._promote((take(table, 0),), inexact=False)
            return jnp.broadcast_to(row, (*inputs.shape, self.features))
        (rows,) = self._promote((take(table, inputs),), inexact=False)
        # Flax ignores `out_sharding` on a mesh whose axes are all automatic.
        if out_sharding is None or not sizes_of(mesh_of([jax.typeof(rows)]), AxisType.Explicit):
            return rows
        return jax.sharding.reshard(rows, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        dtype, x, kernel = self._promoted(query, self.embedding)
        return matmul(x, kernel, input_format=self.input_format, out_dtype=dtype, out_sharding=out_sharding)

    def _folds(self) -> Mapping[str, Fold]:
        return {"embedding": Fold((self.num_embeddings, self.features), contracted=(1,))}

    def _check_only_casts(self) -> None:
        flax_common.check_only_casts(functools.partial(self._promote, inexact=False), [True])
        flax_common.check_only_casts(self._promote, [False, True])
