"""This module has `Part`, which follows a weight through the equations that move it, without moving any of its data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.fusion.graph import Equation, ranges_taken
from jax_blockscale.transforms import equations, moves
from jax_blockscale.transforms.calibration.rows import Rows


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A `Part` is an array of a weight's values, known by the row and the column of each.

    Both index arrays are broadcasts, with strides of zero, so they take far less memory than the weight.
    """

    weight: Rows
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def whole(cls, weight: Rows) -> "Part":
        *leading, length = weight.shape
        rows = np.arange(len(weight.is_done), dtype=np.int32).reshape(*leading, 1)
        matrices = cls(weight, *np.broadcast_arrays(rows, np.arange(length, dtype=np.int32)))
        return matrices.map(storage.view(weight.array).apply)

    def map(self, move: Callable[[Any], Any]) -> "Part":
        return Part(self.weight, move(self.rows), move(self.columns))

    def sliced(self, ranges: Sequence[range], shape: Sequence[int]) -> "Part":
        return self.map(lambda x: x[slices(ranges)].reshape(shape))

    def values(self, read: Callable[[np.ndarray], jax.Array], dtype: np.dtype) -> jax.Array:
        """Returns the plain array. `read` gives the values of some of the weight's rows."""
        rows = compact(self.rows)
        distinct, inverse = np.unique(rows, return_inverse=True)
        return _gathered(read(distinct), inverse.reshape(rows.shape), compact(self.columns), self.rows.shape, dtype)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Part) and self._identity == other._identity

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return self.weight, self.rows.shape, *((x.shape, x.tobytes()) for x in map(compact, (self.rows, self.columns)))


def compact(x: np.ndarray) -> np.ndarray:
    """Undoes a broadcast."""
    return x[(*(slice(None if stride else 1) for stride in x.strides), ...)]


def slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop, each.step) for each in ranges)


def concatenated(parts: Sequence[Part], axis: int) -> Part:
    """Joins parts of one weight and of one shape."""
    shape = np.multiply(parts[0].rows.shape, np.where(np.arange(parts[0].rows.ndim) == axis, len(parts), 1))

    def joined(indices: Sequence[np.ndarray]) -> np.ndarray:
        stack = np.stack(np.broadcast_arrays(*map(compact, indices)), axis)
        if stack.shape[axis + 1] == 1 and not np.ptp(stack, axis).any():
            return np.broadcast_to(compact(indices[0]), shape)
        stack = stack.repeat(indices[0].shape[axis] // stack.shape[axis + 1], axis + 1)
        return np.broadcast_to(stack.reshape(*stack.shape[:axis], -1, *stack.shape[axis + 2 :]), shape)

    return Part(parts[0].weight, joined([part.rows for part in parts]), joined([part.columns for part in parts]))


def moved(equation: Equation, part: Part, indices: Sequence[jax.Array]) -> list[Part] | None:
    """Returns the outputs of an equation that only moves its first input, or None for any other equation."""
    name, params, shapes = equation.name, equation.params, [output.shape for output in equation.outputs]
    if equations.is_float_cast(equation.source):
        return [part]
    if name == "transpose":
        return [part.map(lambda x: x.transpose(params["permutation"]))]
    if name in ("reshape", "squeeze"):
        order = name == "reshape" and params["dimensions"]
        return [part.map(lambda x: (x.transpose(order) if order else x).reshape(shapes[0]))]
    if name == "broadcast_in_dim":
        new = [axis for axis in range(len(shapes[0])) if axis not in params["broadcast_dimensions"]]
        return [part.map(lambda x: np.broadcast_to(np.expand_dims(x, new), shapes[0]))]
    if name in equations.SLICES:
        return [*map(part.sliced, ranges_taken(equation.source), shapes)]
    if name == "dynamic_slice":
        starts = np.clip([*map(int, indices)], 0, np.subtract(part.rows.shape, shapes[0]))
        return [part.sliced([*map(range, starts, starts + shapes[0])], shapes[0])]
    return _indexed(equation, part, indices) if name == "gather" else None


def _indexed(equation: Equation, part: Part, indices: Sequence[jax.Array]) -> list[Part] | None:
    if (indexing := equations.indexing_of(equation.source)) is None:
        return None
    positions, fill_value = moves.positions_of(equation, indexing.axis, indices)
    clipped = np.clip(np.asarray(positions), 0, part.rows.shape[indexing.axis] - 1)
    if fill_value is not None and not np.array_equal(clipped, positions):
        return None

    def take(x: np.ndarray) -> Any:
        stack = np.moveaxis(x, indexing.axis, 0)
        taken = compact(stack)[clipped if stack.strides[0] else 0]
        whole: Any = np.broadcast_to(taken, (*clipped.shape, *stack.shape[1:]))
        return indexing.output.apply(whole)

    return [part.map(take)]


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _gathered(values: jax.Array, rows: jax.Array, columns: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.broadcast_to(values[rows, columns], shape).astype(dtype)
