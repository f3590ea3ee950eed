"""Quantizes wgrad's two operands as a recipe says, along their rows: the tokens, which wgrad contracts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.packed import pad_to
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.matmul.wgrad_scales import quantize_by_group
from jax_blockscale.problems.groups import SEGMENT_ALIGNMENT, expert_of_rows

_ROLES = ("activations", "gradients")  # the recipe's roles of x and of the cotangent
_SIGNS = 0x5B4F_8C2D  # random signs, drawn once. Changing them changes every run that uses `hadamard`.


class QuantizedGroups(NamedTuple):
    """`QuantizedGroups` holds the operands of a K-grouped wgrad."""

    x: QuantizedArray
    cotangent: QuantizedArray
    bounds: jax.Array  # where each group's rows now start
    scales: list[jax.Array]  # what each group's result must be multiplied by


@dataclasses.dataclass(frozen=True)
class WgradQuantizer:
    """A `WgradQuantizer` quantizes one shard's x and cotangent."""

    training: Training
    implementation: str | None
    site: Site

    def dense(self, x: jax.Array, cotangent: jax.Array) -> tuple[QuantizedArray, QuantizedArray]:
        left, right = map(self._quantized, _ROLES, self._hadamard_transformed(x, cotangent))
        return left, right

    def grouped(self, x: jax.Array, cotangent: jax.Array, bounds: jax.Array) -> QuantizedGroups:
        (x, cotangent), bounds = _align_groups((x, cotangent), bounds)
        recipe = self.training.recipe
        (left, by_row), (right, by_column) = (
            quantize_by_group(functools.partial(self._quantized, role), getattr(recipe, role), values, bounds)
            for role, values in zip(_ROLES, self._hadamard_transformed(x, cotangent), strict=True)
        )
        scales = [jnp.expand_dims(scale, axis) for scale, axis in ((by_row, 2), (by_column, 1)) if scale is not None]
        return QuantizedGroups(left, right, bounds, scales)

    def _hadamard_transformed(self, x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not (recipe := self.training.recipe).hadamard:
            return x, cotangent
        size = min(SPECS[Format(recipe.gradients)].block or 32, 32)
        return _hadamard_transform(x, size), _hadamard_transform(cotangent, size) / size

    def _quantized(self, role: str, values: jax.Array) -> QuantizedArray:
        key = self.training.key() if role == "gradients" else None
        return self.training.quantized(values, role, -2, self.implementation, key)


def _hadamard_transform(x: jax.Array, size: int) -> jax.Array:
    """Multiplies each `size` rows by a random-sign Hadamard matrix H, in float32. `H.T @ H` is `size` times I."""
    *batch, rows, columns = x.shape
    blocks = -(-rows // size)
    signs = [[(-1) ** ((i & j).bit_count() + (_SIGNS >> j & 1)) for j in range(size)] for i in range(size)]
    x = pad_to(x, blocks * size, columns).reshape(*batch, blocks, size, columns)
    matrix = np.array(signs, x.dtype)
    x = jnp.einsum("ij,...jc->...ic", matrix, x, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    return x.reshape(*batch, blocks * size, columns)


def _align_groups(arrays: Sequence[jax.Array], bounds: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Pads each group's rows with zeros to a multiple of `SEGMENT_ALIGNMENT`. Returns the arrays and the new bounds."""
    rows, sizes = len(arrays[0]), jnp.diff(bounds)
    capacity = (rows + len(sizes) * (SEGMENT_ALIGNMENT - 1)) // SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT
    padded = jnp.cumulative_sum(sizes + -sizes % SEGMENT_ALIGNMENT, dtype=jnp.int32, include_initial=True)
    group = expert_of_rows(padded, capacity)
    within = jnp.arange(capacity, dtype=jnp.int32) - padded[group]
    sources = jnp.where(within < sizes[group], bounds[group] + within, rows)
    return [x.at[sources].get(mode="fill", fill_value=0) for x in arrays], padded
