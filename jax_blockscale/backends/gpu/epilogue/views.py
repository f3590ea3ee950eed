"""How an array's elements follow from a kernel's coordinates. See cc/kernels/common/epilogue/operands.cuh."""

import dataclasses
import math
from typing import NamedTuple

from jax_blockscale.backends.interface import EpilogueProblem
from jax_blockscale.fusion.program import ALL_COLUMNS

BATCH, M, N = "Batch", "M", "N"


class Axis(NamedTuple):
    source: str
    size: int
    divisor: int = 1
    is_part: bool = False  # of its source, and so `coordinate // divisor % size`


@dataclasses.dataclass(frozen=True)
class View:
    span: int
    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        if (rows := math.prod(axis.size for axis in self.axes[:-1])) >= 2**32:
            raise ValueError(f"a GPU kernel takes arrays of fewer than 2^32 rows, not {rows}; split the operation")

    @property
    def type(self) -> str:
        sources = (f"k{'PartOf' * axis.is_part}{axis.source}" for axis in self.axes)
        return f"View<{', '.join([str(self.span), *sources])}>"

    @property
    def words(self) -> list[int]:
        return [word for axis in self.axes or [Axis(BATCH, 1)] for word in (axis.size, axis.divisor)]

    @property
    def varies_along_m(self) -> bool:
        return any(axis.source == M for axis in self.axes)

    @property
    def is_row_major(self) -> bool:
        """Whether it is [batch, token, channel] or [token, channel], each whole."""
        sources = [axis.source for axis in self.axes if not axis.is_part]
        return len(sources) == len(self.axes) and sources in ([BATCH, M, N], [M, N])

    def is_packed(self, columns: int) -> bool:
        """Whether the elements for that many channels are one aligned access."""
        last = self.axes[-1] if self.axes else None
        return self.span == ALL_COLUMNS or (
            last is not None and last.source == N and last.size * self.span % columns == 0
        )


def of_array(problem: EpilogueProblem, shape: tuple[int, ...], span: int, transposed: bool = False) -> View:
    """For an array that broadcasts with the product. `shape` is as stored."""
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
    """A batch or a token axis of size one is listed too, so that such sizes need no kernel of their own."""
    axes = list(of_array(problem, shape, span, transposed).axes)
    if problem.m == 1:
        axes.insert(-1, Axis(M, 1))
    if problem.batch == 1:
        axes.insert(0, Axis(BATCH, 1))
    return View(span, tuple(axes))


def of_coordinate(problem: EpilogueProblem, axis: int | None, span: int) -> View:
    shape = [1] * len(problem.shape)
    if axis is not None:
        shape[axis] = problem.shape[axis] // max(span, 1)
    return of_array(problem, tuple(shape), span)
