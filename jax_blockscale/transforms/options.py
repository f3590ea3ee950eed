"""Defines `Formats`, which turns `intercept`'s options into those of each `matmul`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.ops.matmul.recipe import Recipe


class Formats(NamedTuple):
    """`Formats` holds `intercept`'s options: the format of packed weights' activations, and plain weights' recipe."""

    input_format: Format | None = None
    recipe: Recipe | None = None

    def options(self, x: Operand, w: Operand, stream: int) -> dict[str, Any]:
        """Returns the options of `matmul` for these operands. `stream` tells apart the products of one jaxpr."""
        if isinstance(w, QuantizedArray):
            return {} if isinstance(x, QuantizedArray) else {"input_format": self.input_format}
        assert self.recipe is not None
        assert not isinstance(x, QuantizedArray)
        return {"recipe": self.recipe, "key": _key_from(x, stream) if self.recipe.stochastic_gradients else None}


def _key_from(x: jax.Array, stream: int) -> jax.Array:
    """Returns a key for stochastic rounding that differs by step and by layer, as the bits of the activations do.

    An unchanged model has no key to give, and one for the whole model would repeat in each iteration of its loops.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return jax.random.wrap_key_data(jnp.stack([jnp.uint32(stream), bits.sum(dtype=jnp.uint32)]), impl="threefry2x32")
