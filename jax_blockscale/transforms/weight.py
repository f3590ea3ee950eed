"""Defines `Weight`, which is what the interpreter holds for a value that it may multiply by in a format."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.sharding.types import sharded_as, varying_over


@dataclasses.dataclass(frozen=True)
class Name:
    """A `Name` is a weight's path, for `explain`. All names are equal, so that like layers share one trace."""

    path: str = dataclasses.field(compare=False)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["dtype", "name"])
@dataclasses.dataclass(frozen=True)
class Weight:
    """A `Weight` is an argument of the model, or a view or a slice of one. It is packed, or trains by a recipe."""

    array: Operand
    dtype: np.dtype  # what the model has cast it to, which may be wider than a packed array's own
    name: Name

    def with_array(self, array: Any) -> "Weight":
        return Weight(array, self.dtype, self.name)


def is_weight(value: object) -> bool:
    return isinstance(value, Weight)


def is_packed(value: object) -> bool:
    return isinstance(value, Weight) and isinstance(value.array, QuantizedArray)


class MustExpand(Exception):
    """`MustExpand` is raised by a rule that cannot keep a weight packed. `explain` shows its message as the reason."""


def typed_as(x: jax.Array, aval: Any) -> jax.Array:
    """Gives `x` the dtype, the explicit sharding and the varying axes of the traced value whose place it takes."""
    return varying_over(sharded_as(x.astype(aval.dtype), aval), aval.manual_axis_type.varying)
