"""Defines `Recipe`, which says how training quantizes the operands of the forward matmul, dgrad and wgrad."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import SPECS, Format, as_activation_format
from jax_blockscale.ops.quantize.api import QuantizeOptions, bind_quantize, key_for_shard


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A `Recipe` says how to quantize the operands of a matmul and of its two gradients, dgrad and wgrad.

    Each of the three matmuls quantizes its operands along the axis that it contracts.

    Attributes:
        activations: the format of `x`.
        weights: the format of `w`.
        gradients: the format of the result's cotangent.
        scale_rule: as in `quantize`, for all three; None takes each format's default.
        stochastic_gradients: rounds the cotangent stochastically, which needs a `key`.
        hadamard: mixes each block of tokens by a fixed random-sign Hadamard matrix before wgrad's operands are
            quantized, so that an outlier does not flush its block's other values.
        square_weight_blocks: gives "nvfp4" weights a scale for each 16 x 16 block, so that both passes see the same
            values.

    >>> Recipe.named("nvfp4").hadamard, Recipe("mxfp8", "mxfp4", "mxfp8_e5m2").weights.value
    (True, 'mxfp4')
    """

    activations: Format | str
    weights: Format | str
    gradients: Format | str
    _: dataclasses.KW_ONLY
    scale_rule: str | None = None
    stochastic_gradients: bool = False
    hadamard: bool = False
    square_weight_blocks: bool = False

    def __post_init__(self) -> None:
        for role in ("activations", "weights", "gradients"):
            object.__setattr__(self, role, format := as_activation_format(getattr(self, role), role))
            if self.scale_rule not in (None, *SPECS[format].scale.rules):
                raise ValueError(f"scale_rule={self.scale_rule!r} does not apply to the {role}' format, {format}")
        for flag in ("stochastic_gradients", "hadamard", "square_weight_blocks"):
            if not isinstance(getattr(self, flag), bool):
                raise TypeError(f"{flag} must be True or False, not {getattr(self, flag)!r}")
        if self.square_weight_blocks and self.weights != Format.NVFP4:
            raise ValueError(f"square_weight_blocks is for nvfp4 weights, not {self.weights}; fp8_128x128 has its own")
        if self.square_weight_blocks and self.scale_rule == "mse":
            raise ValueError("scale_rule='mse' chooses for each row, so it cannot go with square_weight_blocks")

    @classmethod
    def named(cls, name: str) -> Recipe:
        """Returns the recipe "mxfp8", "fp8", "nvfp4" or "mxfp4". Vary one with `dataclasses.replace`.

        >>> dataclasses.replace(Recipe.named("mxfp8"), gradients="mxfp8_e5m2").gradients.value
        'mxfp8_e5m2'
        """
        if not isinstance(name, str) or name.lower() not in _NAMED:
            error = ValueError if isinstance(name, str) else TypeError
            raise error(f"recipe={name!r} must be a Recipe or one of {', '.join(_NAMED)}")
        return _NAMED[name.lower()]


_NAMED = {
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    "fp8": Recipe("fp8_1x128", "fp8_128x128", "fp8_1x128"),
    "nvfp4": Recipe("nvfp4", "nvfp4", "nvfp4", stochastic_gradients=True, hadamard=True, square_weight_blocks=True),
    "mxfp4": Recipe("mxfp4", "mxfp4", "mxfp4", stochastic_gradients=True, hadamard=True),
}


def as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)


def check_key(key: Any, recipe: Recipe) -> None:
    checks.key(key)
    if key is None and recipe.stochastic_gradients:
        raise ValueError("this recipe rounds stochastically: pass a key that differs by step and by layer")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["seed"], meta_fields=["recipe", "is_backward"])
@dataclasses.dataclass(frozen=True)
class Training:
    """A `Training` is a recipe as one matmul uses it, with the seed of that matmul's stochastic rounding."""

    recipe: Recipe
    seed: jax.Array | None  # uint32 [..., 2]; None if the recipe rounds to the nearest
    is_backward: bool = False  # the matmul is a dgrad: x is a cotangent, and w has been transposed

    @classmethod
    def checked(cls, recipe: Any, key: Any, operands: dict[str, Any], input_format: Any) -> Training | None:
        if recipe is None:
            if key is not None:
                raise ValueError("key is for a recipe that rounds stochastically, but recipe is None")
            return None
        recipe = as_recipe(recipe)
        check_key(key, recipe)
        if input_format is not None:
            raise ValueError("recipe chooses the format of x; leave input_format out")
        for name, operand in operands.items():
            if isinstance(operand, QuantizedArray):
                raise TypeError(f"recipe quantizes plain operands, but {name} is {operand.format}; leave recipe out")
        if not recipe.stochastic_gradients:
            return cls(recipe, None)
        return cls(recipe, jax.random.bits(key_for_shard(key, operands), (2,), jnp.uint32))

    @property
    def axis_names(self) -> Any:
        """Returns a tree like this one with the seed's axis names, for `Axes.of`."""
        return jax.tree.map(lambda _: "_", self)

    def key(self, *purposes: jax.Array | int) -> jax.Array | None:
        if self.seed is None:
            return None
        # Under `vmap` one key will do: it is drawn from for the whole batch.
        data = self.seed.sum(axis=range(self.seed.ndim - 1), dtype=jnp.uint32)
        return functools.reduce(jax.random.fold_in, purposes, jax.random.wrap_key_data(data, impl="threefry2x32"))

    def with_stream(self, *purposes: jax.Array | int) -> Training:
        """Returns a copy for another matmul, which draws other random numbers for each value of `purposes`."""
        if self.seed is None or (key := self.key(*purposes)) is None:
            return self
        return dataclasses.replace(self, seed=jax.lax.broadcast_to_rank(jax.random.key_data(key), self.seed.ndim))

    def kernel_format(self, role: str) -> Format | None:
        """Returns the format for `role` if it can be a matmul's `input_format` or `weight_format`, or else None."""
        format = Format(getattr(self.recipe, role))
        if self.recipe.scale_rule is not None or (role == "gradients" and self.seed is not None):
            return None
        spans_shards = SPECS[format].has_tensor_scale or SPECS[format].block is None
        return None if role == "weights" and spans_shards else format

    def quantized(
        self, x: jax.Array, role: str, axis: int, implementation: str | None, key: jax.Array | None = None
    ) -> QuantizedArray:
        """Quantizes `x` along `axis` to the recipe's format for `role`: "activations", "weights" or "gradients"."""
        format, is_weight = getattr(self.recipe, role), role == "weights"
        options = QuantizeOptions(
            format,
            axis,
            self.recipe.scale_rule or SPECS[format].scale.rules[0],
            scales_each_row=SPECS[format].has_tensor_scale and not is_weight,
            implementation=implementation,
            has_square_blocks=is_weight and self.recipe.square_weight_blocks,
        )
        return bind_quantize(x, None, key, options)
