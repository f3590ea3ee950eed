"""A *prologue* is the work before a matmul that one row of its activations needs: element-wise steps, and reductions
along K. `find` follows the activations back through a graph to the arrays that a kernel must read.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.fusion.builder import is_elementwise, unsupported_reason
from jax_blockscale.fusion.graph import Equation, Value
from jax_blockscale.fusion.operations import DTYPES, ELEMENTWISE, FLOATS, REDUCTIONS
from jax_blockscale.fusion.program import ALL_COLUMNS, ONE_COLUMN, Step

# A kernel holds a whole row in registers, in runs of eight values.
RUN, MAX_K = 8, 32768
MAX_REDUCTIONS, _MAX_OPERANDS, _MAX_DEPTH = 16, 16, 64


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["operands"], meta_fields=["steps", "by_row", "results", "shape"]
)
@dataclasses.dataclass(frozen=True)
class Prologue:
    """A `Prologue` computes `[..., K]` values. Its steps are those of a `Program`, and these:

    op        parameter
    constant  the bits of a float32 or an int32, as an int32
    reduce_*  none: it is one of `operations.REDUCTIONS`

    A step's span says whether it varies along K. Its operands may have any shapes with the right elements in order.
    """

    operands: Sequence[Any]
    steps: tuple[Step, ...]
    by_row: tuple[bool, ...]  # whether each operand has values of its own for each row
    results: tuple[int, ...]  # the step of the activations, and then those that other operations read too
    shape: tuple[int, ...]

    @classmethod
    def identity(cls, x: Any) -> Prologue:
        step = Step("operand", (), x.dtype, ONE_COLUMN, 0)
        return cls([x], (step,), (True,), (0,), x.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def k(self) -> int:
        return self.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.steps[self.results[0]].dtype

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the operations that `explain` shows."""
        return tuple(
            dict.fromkeys(step.op for step in self.steps if step.inputs and not only_repeats(self.steps, step))
        )


def only_repeats(steps: Sequence[Step], step: Step) -> bool:
    """Tells whether one of a prologue's `steps` only repeats its input along K."""
    return step.op == "cast" and steps[step.inputs[0]].dtype == step.dtype


def constant_of(step: Step) -> np.ndarray:
    """Returns the value of a constant step."""
    assert isinstance(step.parameter, int)
    return np.asarray(step.parameter, np.int32).view(_word_dtype(step.dtype)).astype(step.dtype)


def _word_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


class _Extent(NamedTuple):
    """An `_Extent` says along which of the activations' two axes a value has elements."""

    rows: bool
    k: bool

    @property
    def span(self) -> int:
        return ONE_COLUMN if self.k else ALL_COLUMNS


def find(
    x: Value,
    readers: Collection[Equation],
    users: Mapping[Value, Sequence[Equation | None]],
    constants: Mapping[Value, Any],
    is_computed: Callable[[Value], bool],
) -> tuple[Prologue, list[Value]] | None:
    """Returns the prologue of the `readers`' activations `x`, or None if there is no work for one.

    Its operands are `Value`s. It comes with the values of its further results, which it stores for their other users.
    """
    if not x.aval.size or x.shape[-1] % RUN or x.shape[-1] > MAX_K:
        return None
    finder = _Finder(x, constants, is_computed)
    result = finder.step_for(x, finder.whole)
    reductions = sum(step.op in REDUCTIONS for step in finder.steps)
    if not finder.steps[result].inputs or len(finder.leaves) > _MAX_OPERANDS or reductions > MAX_REDUCTIONS:
        return None

    def is_read_elsewhere(value: Value, step: int) -> bool:
        return any(user not in finder.equations and not (step == result and user in readers) for user in users[value])

    whole = ((value, step) for (value, extent), step in finder.found.items() if extent == finder.whole)
    stored = sorted({step for value, step in whole if step in finder.computes and is_read_elsewhere(value, step)})
    leaves, by_row = zip(*finder.leaves, strict=True) if finder.leaves else ((), ())
    prologue = Prologue(list(leaves), tuple(finder.steps), by_row, (result, *stored), x.shape)
    return prologue, [finder.computes[step] for step in stored]


class _Finder:
    """A `_Finder` turns values into steps. It reads from memory whatever it cannot compute."""

    def __init__(self, x: Value, constants: Mapping[Value, Any], is_computed: Callable[[Value], bool]) -> None:
        self.rows, self.k = math.prod(x.shape[:-1]), x.shape[-1]
        self.whole = _Extent(self.rows > 1, True)
        self.steps: list[Step] = []
        self.leaves: list[tuple[Value, bool]] = []
        self.found: dict[tuple[Value, _Extent], int] = {}
        self.computes: dict[int, Value] = {}  # the value of each step that is an equation's
        self.equations: set[Equation | None] = set()
        self._constants, self._is_computed = constants, is_computed

    def step_for(self, value: Value, extent: _Extent, depth: int = 0) -> int:
        if (value, extent) not in self.found:
            equation = None if self._is_computed(value) or depth == _MAX_DEPTH else value.producer
            if equation is None or (extents := self._extents_of_inputs(equation, extent)) is None:
                self.found[value, extent] = self._read(value, extent)
            else:
                inputs = (self.step_for(x, own, depth + 1) for x, own in zip(equation.inputs, extents, strict=True))
                self.found[value, extent] = self._compute(equation, tuple(inputs), extent)
        return self.found[value, extent]

    def _extents_of_inputs(self, equation: Equation, extent: _Extent) -> list[_Extent] | None:
        """Returns the inputs' extents, given the output's, or None if a prologue cannot run the equation."""
        if len(equation.inputs) == 0 or any(value.aval.dtype not in DTYPES for value in equation.inputs):
            return None
        first, shape = equation.inputs[0], equation.outputs[0].shape
        if equation.keeps_values:
            return [extent]
        if equation.name in REDUCTIONS:
            kept = [1 if axis in equation.params["axes"] else size for axis, size in enumerate(first.shape)]
            along_k = _Extent(extent.rows, True)
            is_along_k = (
                first.aval.size == self._size(along_k) and self._broadcast(kept, first.shape, along_k) == extent
            )
            return [along_k] if is_along_k and not extent.k and first.dtype in FLOATS else None
        if equation.name == "broadcast_in_dim":
            sizes = dict(zip(equation.params["broadcast_dimensions"], first.shape, strict=True))
            shapes = [tuple(sizes.get(axis, 1) for axis in range(len(shape)))]
        elif is_elementwise(equation) and not unsupported_reason(equation):
            shapes = [value.shape or (1,) * len(shape) for value in equation.inputs]
        else:
            return None
        extents = [each for own in shapes if (each := self._broadcast(own, shape, extent)) is not None]
        return extents if len(extents) == len(equation.inputs) else None

    def _broadcast(self, own: Sequence[int], shape: Sequence[int], extent: _Extent) -> _Extent | None:
        """Returns the extent of an array that broadcasts to `shape`, or None if it has only a part of the rows or K."""
        rows, sizes = self.rows if extent.rows else 1, [*itertools.accumulate(shape, operator.mul, initial=1)]
        if rows not in sizes:
            return _Extent(False, False) if math.prod(own) == 1 else extent if tuple(own) == tuple(shape) else None
        own_rows, own_k = math.prod(own[: sizes.index(rows)]), math.prod(own[sizes.index(rows) :])
        return _Extent(own_rows > 1, own_k > 1) if own_rows in (1, rows) and own_k in (1, self.k) else None

    def _size(self, extent: _Extent) -> int:
        return (self.rows if extent.rows else 1) * (self.k if extent.k else 1)

    def _compute(self, equation: Equation, inputs: tuple[int, ...], extent: _Extent) -> int:
        (output,), first = equation.outputs, self.steps[inputs[0]]
        self.equations.add(equation)
        is_named = equation.name in REDUCTIONS or (equation.name in ELEMENTWISE and not equation.keeps_values)
        if not is_named and (first.dtype, first.span) == (output.aval.dtype, extent.span):
            return inputs[0]
        parameter = ELEMENTWISE[equation.name].parameter if equation.name in ELEMENTWISE else None
        op = equation.name if is_named else "cast"
        self.steps.append(Step(op, inputs, output.aval.dtype, extent.span, parameter and equation.params[parameter]))
        if extent == self.whole:
            self.computes[len(self.steps) - 1] = output
        return len(self.steps) - 1

    def _read(self, value: Value, extent: _Extent) -> int:
        constant, dtype = self._constants.get(value), value.aval.dtype
        if constant is not None and not isinstance(constant, jax.Array) and not value.shape and dtype.itemsize <= 4:
            word = np.asarray(constant, dtype).astype(_word_dtype(dtype))
            self.steps.append(Step("constant", (), dtype, ALL_COLUMNS, int(word.view(np.int32))))
        else:
            self.steps.append(Step("operand", (), dtype, extent.span, len(self.leaves)))
            self.leaves.append((value, extent.rows))
        return len(self.steps) - 1
