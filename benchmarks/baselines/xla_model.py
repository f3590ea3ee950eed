"""Makes a model's plain weights go through `jnp.matmul`, as they would without this package."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_blockscale import models
from jax_blockscale.models.layers.linear import Epilogue, Linear, identity
from jax_blockscale.models.layers.table import Table


class XlaLinear(Linear):
    def __call__(self, x: jax.Array, epilogue: Epilogue = identity, out_dtype: Any = jnp.float32) -> jax.Array:
        y = jnp.matmul(x.astype(self.dtype), self.kernel[...], preferred_element_type=jnp.float32)
        return epilogue(y if self.bias is None else y + self.bias[...]).astype(out_dtype)


class XlaTable(Table):
    def scores(self, x: jax.Array) -> jax.Array:
        return jnp.matmul(x.astype(self.dtype), self.rows[...].mT, preferred_element_type=jnp.float32)


def with_xla_products(model: models.Model) -> models.Model:
    """Returns a model that shares the arrays of an unquantized one."""
    model, replacements = nnx.clone(model), {Linear: XlaLinear, Table: XlaTable}
    for _, layer in list(nnx.iter_modules(model)):
        if replacement := replacements.get(type(layer)):
            object.__setattr__(layer, "__class__", replacement)
    return model
