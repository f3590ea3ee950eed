"""Quantizes wgrad's two operands as a recipe says, along their rows: the tokens, which wgrad contracts."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.packed import pad_to
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.lowering import quantizes_weight
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.matmul.wgrad_scales import quantize_by_group
from jax_blockscale.problems.groups import aligned_bounds, aligned_capacity, expert_of_rows

_ROLES = ("activations", "gradients")  # the recipe's roles of x and of the cotangent
_SIGNS = 0x5B4F_8C2D  # random signs, drawn once. Changing them changes every run that uses `hadamard`.


@dataclasses.dataclass(frozen=True)
class WgradQuantizer:
    """A `WgradQuantizer` applies a recipe to one shard's plain operands of `x.mT @ cotangent`."""

    training: Training
    site: Site

    def dense(self, operands: MatmulOperands) -> MatmulOperands:
        if options := self._quantizing_options(operands.options):
            return dataclasses.replace(operands, options=options)
        quantized = functools.partial(self._quantized, operands.options)
        left, right = map(quantized, _ROLES, self._hadamard_transformed(*_by_token(operands)))
        return dataclasses.replace(operands, x=left.mT, w=right)

    def grouped(self, operands: KGroupedOperands) -> tuple[KGroupedOperands, list[jax.Array]]:
        """Returns the new operands, and the scales that each group's result must be multiplied by."""
        if options := self._quantizing_options(operands.options):
            return dataclasses.replace(operands, options=options), []
        (x, cotangent), bounds = _align_groups(_by_token(operands), operands.bounds)
        (left, by_row), (right, by_column) = (
            quantize_by_group(
                functools.partial(self._quantized, operands.options, role),
                getattr(self.training.recipe, role),
                values,
                bounds,
            )
            for role, values in zip(_ROLES, self._hadamard_transformed(x, cotangent), strict=True)
        )
        scales = [jnp.expand_dims(scale, axis) for scale, axis in ((by_row, 2), (by_column, 1)) if scale is not None]
        return dataclasses.replace(operands, x=left.mT, w=right, bounds=bounds), scales

    def _quantizing_options(self, options: MatmulOptions) -> MatmulOptions | None:
        """Returns the options under which the matmul quantizes both operands itself, or None if it cannot."""
        x_format, w_format = map(self.training.kernel_format, _ROLES)
        options = dataclasses.replace(options, input_format=x_format, weight_format=w_format)
        backend, _ = registry.choose(options.implementation, self.site.platform, self.site.target)
        return options if quantizes_weight(backend, x_format, options) and not self.training.recipe.hadamard else None

    def _hadamard_transformed(self, x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not (recipe := self.training.recipe).hadamard:
            return x, cotangent
        size = min(SPECS[Format(recipe.gradients)].block or 32, 32)
        return _hadamard_transform(x, size), _hadamard_transform(cotangent, size) / size

    def _quantized(self, options: MatmulOptions, role: str, values: jax.Array) -> QuantizedArray:
        key = self.training.key() if role == "gradients" else None
        return self.training.quantized(values, role, -2, options.implementation, key)


def _by_token(operands: MatmulOperands) -> tuple[jax.Array, jax.Array]:
    """Returns x and the cotangent, each with a row for each token."""
    x, cotangent = jax.tree.leaves((operands.x, operands.w))
    return x.mT, cotangent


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
    capacity, padded = aligned_capacity(rows, len(sizes)), aligned_bounds(bounds)
    group = expert_of_rows(padded, capacity)
    within = jnp.arange(capacity, dtype=jnp.int32) - padded[group]
    sources = jnp.where(within < sizes[group], bounds[group] + within, rows)
    return [x.at[sources].get(mode="fill", fill_value=0) for x in arrays], padded
