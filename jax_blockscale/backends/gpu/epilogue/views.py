"""This module works out how a kernel addresses an epilogue's arrays from its coordinates: batch, M and N.

Batch and M may each merge several of the caller's axes. A view lists the axes that an array really has, so no array is
broadcast or transposed in memory. cc/kernels/common/epilogue/operands.cuh has the C++ side.
"""

import dataclasses
import math
from typing import NamedTuple

from jax_blockscale.backends.interface import EpilogueProblem
from jax_blockscale.fusion.program import ALL_COLUMNS

BATCH, M, N = "Batch", "M", "N"


class Axis(NamedTuple):
    """An `Axis` is one axis of an array in memory, and the coordinate that indexes it."""

    source: str  # the coordinate: `BATCH`, `M` or `N`
    size: int
    divisor: int = 1
    is_part: bool = False  # the axis is only part of its coordinate, so its index is `coordinate // divisor % size`


@dataclasses.dataclass(frozen=True)
class View:
    """A `View` maps a position in the matmul's result to an element of an array."""

    span: int  # the result's columns that one element stands for, or `ALL_COLUMNS`
    axes: tuple[Axis, ...]  # the array's axes, outermost first

    def __post_init__(self) -> None:
        if (rows := math.prod(axis.size for axis in self.axes[:-1])) >= 2**32:
            raise ValueError(f"a GPU kernel takes arrays of fewer than 2^32 rows, not {rows}; split the operation")

    @property
    def type(self) -> str:
        """Returns the view's C++ type, which holds no sizes."""
        sources = (f"k{'PartOf' * axis.is_part}{axis.source}" for axis in self.axes)
        return f"View<{', '.join([str(self.span), *sources])}>"

    @property
    def words(self) -> list[int]:
        """Returns the view's sizes and divisors, which the kernel is given at run time."""
        return [word for axis in self.axes or [Axis(BATCH, 1)] for word in (axis.size, axis.divisor)]

    @property
    def varies_along_m(self) -> bool:
        return any(axis.source == M for axis in self.axes)

    @property
    def is_row_major(self) -> bool:
        """Says whether the array is `[batch, M, N]` or `[M, N]`, with each coordinate whole."""
        sources = [axis.source for axis in self.axes if not axis.is_part]
        return len(sources) == len(self.axes) and sources in ([BATCH, M, N], [M, N])

    def is_packed(self, columns: int) -> bool:
        """Says whether the elements for that many adjacent columns are one aligned access."""
        last = self.axes[-1] if self.axes else None
        return self.span == ALL_COLUMNS or (
            last is not None and last.source == N and last.size * self.span % columns == 0
        )


def of_array(problem: EpilogueProblem, shape: tuple[int, ...], span: int, transposed: bool = False) -> View:
    """Returns the view of an array that broadcasts with the matmul's result. `shape` is its shape in memory."""
    order = list(range(len(shape)))
    if transposed:
        order[-2:] = order[:-3:-1]
    axes: list[Axis] = []
    for axis, size in zip(order, shape, strict=True):
        if axis == len(shape) - 1:
            axes += [Axis(N, size)] * (span != ALL_COLUMNS)
        elif size != 1:
            source = BATCH if axis in problem.batch_axes else M
            siblings = problem.batch_axes if source == BATCH else problem.m_axes
            divisor = math.prod(problem.shape[later] for later in siblings if later > axis)
            if axes and axes[-1].source == source and axes[-1].divisor == size * divisor:
                size *= axes.pop().size
            axes.append(Axis(source, size, divisor, size != (problem.batch if source == BATCH else problem.m)))
    return View(span, tuple(axes))


def of_result(problem: EpilogueProblem, shape: tuple[int, ...], span: int, transposed: bool = False) -> View:
    """Returns the view of a result. It keeps a batch or an M of one, so that such sizes need no kernel of their own."""
    axes = list(of_array(problem, shape, span, transposed).axes)
    if problem.m == 1:
        axes.insert(-1, Axis(M, 1))
    if problem.batch == 1:
        axes.insert(0, Axis(BATCH, 1))
    return View(span, tuple(axes))


def of_coordinate(problem: EpilogueProblem, axis: int | None, span: int) -> View:
    """Returns the view of an iota along `axis` of the matmul's result, or of zeros if `axis` is None."""
    shape = [1] * len(problem.shape)
    if axis is not None:
        shape[axis] = problem.shape[axis] // max(span, 1)
    return of_array(problem, tuple(shape), span)
