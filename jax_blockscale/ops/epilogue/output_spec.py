"""Defines `OutputSpec`, which says whether results are cast to `out_dtype` or quantized to `out_format`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import check_tensor_scale, is_given, tensor_scale_per_row
from jax_blockscale.array.view import size_of
from jax_blockscale.formats import SPECS, Format, as_activation_format
from jax_blockscale.fusion.labels import COLUMN, adjacent_columns, runs_along, with_adjacent_columns
from jax_blockscale.fusion.moves import from_storage, to_storage
from jax_blockscale.fusion.program import ALL_COLUMNS, Operand, Program
from jax_blockscale.fusion.split import Split, Stored
from jax_blockscale.sharding.types import sharded_as


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """An `OutputSpec` holds the `out_dtype`, `out_format` and `out_tensor_scale` of a call.

    It applies to floating-point results. Integers and booleans stay as they are.
    """

    dtype: np.dtype
    format: Format | None = None
    tensor_scale: Any = None
    # Whether a kernel may read and write transposed arrays. If not, XLA transposes, and may cancel one against another.
    fuses_transposes: bool = True

    @classmethod
    def checked(cls, default_dtype: np.dtype, out_dtype: Any, out_format: Any, out_tensor_scale: Any) -> OutputSpec:
        dtype = default_dtype if out_dtype is None else checks.float_dtype(out_dtype, "out_dtype")
        format = None if out_format is None else as_activation_format(out_format, "out_format")
        if out_tensor_scale is not None and (format is None or not SPECS[format].has_tensor_scale):
            raise ValueError(f'out_tensor_scale is for out_format="nvfp4" only, but out_format is {format}')
        check_tensor_scale(out_tensor_scale, "out_tensor_scale")
        return cls(dtype, format, out_tensor_scale)

    @property
    def blocks_span_tiles(self) -> bool:
        return self.format is not None and (SPECS[self.format].block is None or SPECS[self.format].block_rows > 1)

    @property
    def lacks_tensor_scale(self) -> bool:
        is_needed = self.format is not None and SPECS[self.format].has_tensor_scale
        return is_needed and not is_given(self.tensor_scale)

    def add_to(self, split: Split, rows_shape: tuple[int, ...]) -> tuple[Program, list[Any]]:
        """Returns the split's program and its operands, extended by as much casting and quantizing as a kernel can do.

        `rows_shape` is the accumulators' `[..., M]`.
        """
        program, arrays = split.program, list(split.operands)
        operands, results = list(program.operands), list(program.results)
        for index, (result, stored) in enumerate(zip(program.results, split.stored, strict=True)):
            if is_float(result.dtype) and self.format is None and stored.is_only_moved:
                results[index] = result._replace(dtype=self.dtype)
            elif is_float(result.dtype) and self._quantizes_in_kernel(stored):
                scale = self._scale_for_kernel(stored, rows_shape)
                results[index] = result._replace(
                    format=self.format, tensor_scale=None if scale is None else len(arrays)
                )
                if scale is not None:
                    operands.append(Operand(ALL_COLUMNS))
                    arrays.append(scale)

        names, outside, quantized = program.names, program.outside, sum(r.format is not None for r in results)
        if quantized:
            names += (f"quantize {self.format}",)
        if self.format is not None and quantized < sum(is_float(leaf.dtype) for leaf in split.distinct_results):
            outside += (f"quantize {self.format}: {self._reason_for_second_pass()}",)
        return Program(program.steps, tuple(operands), tuple(results), names, outside), arrays

    def restore(self, results: Sequence[jax.Array | Packed], stored: Sequence[Stored]) -> list[Any]:
        """Returns a kernel's results in the shapes that the epilogue gave them."""

        def restored(result: jax.Array | Packed, stored: Stored) -> jax.Array | QuantizedArray:
            if not isinstance(result, Packed):
                return sharded_as(stored.restore(result), stored.aval)
            data, scales = (_restored_leaf(leaf, stored) for leaf in result[:2])
            return self.wrap(Packed(data, scales, self._scale_by_row(stored)), stored.shape[-1])

        return [*map(restored, results, stored)]

    def wrap(self, packed: Packed, length: int) -> QuantizedArray:
        assert self.format is not None
        return storage.wrap(packed, self.format, length=length, axis=-1, dtype=self.dtype)

    def _quantizes_in_kernel(self, stored: Stored) -> bool:
        if self.format is None or not stored.is_final or not stored.shape:
            return False
        if self.blocks_span_tiles or self.lacks_tensor_scale:
            return False
        *leading, last = stored.labels
        if not runs_along([*leading, last[:-1]], COLUMN) and adjacent_columns(last) == stored.shape[-1]:
            return True  # The value's rows are the kernel's.
        return not self._has_many_tensor_scales and adjacent_columns(last) % SPECS[self.format].block_length(1) == 0

    @property
    def _has_many_tensor_scales(self) -> bool:
        return is_given(self.tensor_scale) and np.size(self.tensor_scale) != 1

    def _reason_for_second_pass(self) -> str:
        if self.blocks_span_tiles:
            return "its blocks span many tiles"
        if self.lacks_tensor_scale:
            return "its tensor scale needs every value first; give out_tensor_scale"
        if self._has_many_tensor_scales:
            return "its blocks or its tensor scales do not run along the kernel's axes"
        return "its blocks do not run along the kernel's columns"

    def _scale_by_row(self, stored: Stored) -> jax.Array | None:
        if self.tensor_scale is None:
            return None
        return tensor_scale_per_row(self.tensor_scale, stored.shape[:-1], "out_tensor_scale")

    def _scale_for_kernel(self, stored: Stored, rows_shape: tuple[int, ...]) -> jax.Array | None:
        """Returns the tensor scale of each of the accumulator's rows, as `[..., M, 1]`."""
        if self.tensor_scale is None:
            return None
        if self._has_many_tensor_scales:
            scale = to_storage(self._scale_by_row(stored), stored.labels[:-1], (*rows_shape, 1))
        else:
            scale = tensor_scale_per_row(self.tensor_scale, rows_shape, "out_tensor_scale")
        return scale.reshape(*rows_shape, 1)


def _restored_leaf(leaf: jax.Array, stored: Stored) -> jax.Array:
    """Returns the codes or the scales of a result that the kernel quantized, with the value's leading axes."""
    others = itertools.chain(*stored.labels[:-1], stored.labels[-1][:-1])
    runs = size_of(factor for factor in others if factor.axis == COLUMN)  # of neighbouring columns, in one row
    return from_storage(leaf, with_adjacent_columns(stored.labels, len(stored.labels) - 1, leaf.shape[-1] // runs))
