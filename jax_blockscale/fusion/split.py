"""`Split` divides an epilogue into what runs before a kernel, inside it and after it."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_blockscale.fusion import masking, rows
from jax_blockscale.fusion.builder import Builder, Leaf, Unfusable
from jax_blockscale.fusion.graph import Equation, Graph, Value
from jax_blockscale.fusion.labels import ROW, Labels, is_transposed, runs_along
from jax_blockscale.fusion.moves import from_storage, is_in_storage_order, to_storage
from jax_blockscale.fusion.program import Operand, Program, Result
from jax_blockscale.fusion.replay import Replay

_UNNAMED = ("accumulator", "operand", "coordinate")


class Stored(NamedTuple):
    """A `Stored` describes one of the program's results, and what the rest of the epilogue does with it."""

    aval: Any  # the value's type in the traced epilogue
    is_final: bool  # whether the epilogue returns the value
    is_only_moved: bool  # whether no arithmetic follows, so that the value may be cast early
    labels: Labels
    transposed: bool  # whether the kernel swaps the last two axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    def restore(self, result: jax.Array) -> jax.Array:
        """Returns the program's result with the axes that the epilogue gave it."""
        return from_storage(result, self.labels, self.transposed)


class _Note(NamedTuple):
    """A `_Note` gives the reason why an operation runs after the kernel."""

    operation: str
    reason: str


class Split:
    """A `Split` traces `epilogue` on a value of type `aval`, and fuses what it can.

    That value has these `axes`, counted from the end, of an accumulator of `rank` axes. A kernel is to run `program` on
    `operands`, once they have that rank. `finish` then runs the *remainder*: the equations that were not fused.

    `get_row_mask` gives the rows to keep, or None for all. Without `fuses_transposes`, the program reads and writes
    only in the accumulator's order.
    """

    def __init__(
        self,
        epilogue: Callable[[jax.Array], Any],
        aval: Any,
        axes: Sequence[int],
        rank: int,
        get_row_mask: Callable[[], jax.Array | None] = lambda: None,
        fuses_transposes: bool = True,
    ) -> None:
        self._graph = graph = Graph(epilogue, aval)
        self._builder = Builder(graph, axes, rank, lambda: get_row_mask() is not None)
        self._fused, self._get_row_mask, self._fuses_transposes = self._builder.fused, get_row_mask, fuses_transposes
        notes = self._fuse_what_can_be()

        self._final = [value for value in dict.fromkeys(graph.results) if value in self._fused]
        self._remainder, self._intermediates = self._find_remainder(
            [value for value in graph.results if value not in self._fused]
        )
        self.stored = [self._describe(value, is_final=True) for value in self._final]
        self.stored += [self._describe(value, is_final=False) for value in self._intermediates]
        outside = _by_reason(notes[equation] for equation in _without_last_moves(self._remainder) if equation in notes)
        self.program, self.operands = self._assemble([*self._final, *self._intermediates], outside)

    @property
    def distinct_results(self) -> list[Any]:
        """Returns the types of the epilogue's results, with a value that it returns twice listed once."""
        return [value.aval for value in dict.fromkeys(self._graph.results)]

    @property
    def is_all_in_program(self) -> bool:
        """Tells whether the program alone gives the epilogue's values."""
        are_in_order = all(is_in_storage_order(stored.labels, stored.transposed) for stored in self.stored)
        return are_in_order and not self._remainder and len(self._final) == len(self._graph.results)

    @property
    def has_custom_derivatives(self) -> bool:
        """Tells whether the epilogue has derivative rules, which the program has lost."""
        return any(equation.has_own_derivative for equation in self._graph.equations)

    def replay(self) -> tuple[Replay, list[jax.Array]]:
        """Returns a `Replay` that computes the `stored` values, and the tracers to give it."""
        graph, stored = self._graph, [*self._final, *self._intermediates]
        # What ran before the kernel is not run again, unless masking.py has to follow the rows through it.
        given = graph.known if self._get_row_mask() is None else graph.constants
        equations = graph.needed_for(stored, given, effects=False)
        read = {x: given[x] for equation in equations for x in equation.inputs if x in given}
        traced = {value: array for value, array in read.items() if isinstance(array, jax.core.Tracer)}
        constants = {value: array for value, array in read.items() if value not in traced}
        steps = self._live_steps(stored)
        fused = {
            value: each._replace(step=steps[each.step]) for value, each in self._fused.items() if each.step in steps
        }
        replay = Replay(equations, graph.argument, list(traced), constants, stored, fused, self._outers(fused))
        return replay, list(traced.values())

    def finish(self, results: Sequence[Any], convert: Callable[[Any], Any]) -> Any:
        """Runs the remainder, and returns the epilogue's results with `convert` applied to each leaf.

        `results` are the program's, in their `stored` shapes. Where only some rows are kept, the others are zero in
        `results`, and are zeroed again in what is computed from them.
        """
        final = dict(zip(self._final, results[: len(self._final)], strict=True))
        self._graph.known.update(zip(self._intermediates, results[len(self._final) :], strict=True))
        if not self._remainder or (row_mask := self._get_row_mask()) is None:
            self._graph.run(self._remainder)
        else:
            targets = self._graph.results
            masked = rows.values_to_mask(self._remainder, targets, self._outers(self._intermediates), len(row_mask))
            masking.run(self._remainder, self._graph.known, targets, masked, row_mask)
        values = self._graph.known | final
        converted = {value: convert(values[value]) for value in dict.fromkeys(self._graph.results)}
        return jax.tree.unflatten(self._graph.result_tree, [converted[value] for value in self._graph.results])

    def _outers(self, values: Iterable[Value]) -> dict[Value, int]:
        """Returns the `outer` of each fused value, which rowwise.py defines. A single row has no label."""
        outers = {}
        for value in (value for value in values if 0 not in value.shape):
            row_axes = (axis for axis, label in enumerate(self._fused[value].labels) if runs_along([label], ROW))
            outers[value] = math.prod(value.shape[: next(row_axes, 0)])
        return outers

    def _fuse_what_can_be(self) -> dict[Equation, _Note]:
        """Fuses every equation that it can.

        Returns, for each equation that depends on the accumulator, the reason to show if it runs after the kernel.
        """
        notes: dict[Equation, _Note] = {}
        blockers: dict[Value, _Note] = {}  # values that only exist after the kernel, each with its first cause
        for equation in self._graph.equations:
            inner = [value.body_result for value in equation.outputs if value.body_result is not None]
            earlier = next((blockers[value] for value in equation.inputs if value in blockers), None)
            if earlier is None and not equation.has_effects and self._fused.keys().isdisjoint(equation.inputs):
                continue
            within = next((blockers[value] for value in inner if value in blockers), None)
            if blocker := earlier or within or self._try_to_fuse(equation, inner):
                blockers.update(dict.fromkeys(equation.outputs, blocker))
                notes[equation] = _Note(equation.name, f"it follows {earlier.operation}") if earlier else blocker
            else:
                notes[equation] = _Note(equation.name, "computing it later is cheaper than storing it too")
        return notes

    def _try_to_fuse(self, equation: Equation, inner: list[Value]) -> _Note | None:
        """Fuses the equation and returns None, or returns why it cannot be fused."""
        try:
            self._fuse(equation, inner)
        except Unfusable as error:
            return _Note(equation.name, str(error))
        return None

    def _fuse(self, equation: Equation, inner: list[Value]) -> None:
        if equation.has_effects:
            raise Unfusable("it has side effects")
        if inner and all(value in self._fused for value in inner):
            self._fused.update(zip(equation.outputs, [self._fused[value] for value in inner], strict=True))
        else:
            self._builder.fuse(equation)

    def _find_remainder(self, targets: list[Value]) -> tuple[list[Equation], list[Value]]:
        """Returns the equations that run after the kernel, and their fused input: the latest one value that will do."""
        available = set(self._fused)
        while True:
            remainder = self._graph.needed_for(targets, available, effects=True)
            intermediates = {value for equation in remainder for value in equation.inputs if value in available}
            if len(intermediates) <= 1:
                return remainder, list(intermediates)
            available.remove(max(intermediates, key=lambda value: value.producer.position if value.producer else -1))

    def _live_steps(self, stored: list[Value]) -> dict[int, int]:
        """Returns the builder's index of each step that `stored` needs, with its index in the program."""
        live = {0, *(self._fused[value].step for value in stored)}
        for index, step in reversed([*enumerate(self._builder.steps)]):
            if index in live:
                live.update(step.inputs)
        return {old: new for new, old in enumerate(sorted(live))}

    def _assemble(self, stored: list[Value], outside: tuple[str, ...]) -> tuple[Program, list[Any]]:
        """Returns the program and its operands, with only the steps and operands that `stored` needs."""
        all_steps, renumbered = self._builder.steps, self._live_steps(stored)
        steps, leaves, operands = [], [], []
        for step in (all_steps[index] for index in renumbered):
            if step.op == "operand":
                assert isinstance(step.parameter, int)
                leaves.append(self._builder.leaves[step.parameter])
                operands.append(Operand(step.span, self._fuses_transposes and is_transposed(leaves[-1].labels)))
                step = step._replace(parameter=len(operands) - 1)
            steps.append(step._replace(inputs=tuple(renumbered[i] for i in step.inputs)))

        last_steps = zip((self._fused[value].step for value in stored), self.stored, strict=True)
        results = [Result(renumbered[i], all_steps[i].dtype, each.transposed) for i, each in last_steps]
        names = [step.op for step in steps if step.op not in _UNNAMED] + ["transpose" for r in results if r.transposed]
        program = Program(tuple(steps), tuple(operands), tuple(results), tuple(dict.fromkeys(names)), outside)
        self._graph.run(self._graph.needed_for((leaf.value for leaf in leaves), (), effects=False))
        return program, [*map(self._arrange, leaves, operands)]

    def _arrange(self, leaf: Leaf, operand: Operand) -> Any:
        """Returns a leaf's array as the kernel reads it."""
        array = self._graph.known[leaf.value]
        if not isinstance(array, jax.Array):
            array = np.asarray(array, leaf.value.aval.dtype)
        return to_storage(array, leaf.labels, self._builder.shape(operand.span), operand.transposed)

    def _describe(self, value: Value, is_final: bool) -> Stored:
        labels = self._fused[value].labels
        transposed = self._fuses_transposes and is_transposed(labels) and is_in_storage_order(labels, transposed=True)
        return Stored(value.aval, is_final, is_final or self._is_only_moved(value), labels, transposed)

    def _is_only_moved(self, value: Value) -> bool:
        reached = {value}
        for equation in self._remainder:
            if not reached.isdisjoint(equation.inputs):
                if not equation.only_moves:
                    return False
                reached.update(equation.outputs)
        return True


def _without_last_moves(equations: Sequence[Equation]) -> list[Equation]:
    """Returns the equations without the reshapes and transposes that no other work follows."""
    kept, read = [], set[Value]()
    for equation in reversed(equations):
        if not equation.only_rearranges or equation.outputs[0] in read:
            kept.append(equation)
            read.update(equation.inputs)
    return kept[::-1]


def _by_reason(notes: Iterable[_Note]) -> tuple[str, ...]:
    """Returns a line "operations: reason" for each distinct reason."""
    names: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for operation, reason in notes:
        names[reason][operation] = None
    return tuple(f"{', '.join(operations)}: {reason}" for reason, operations in names.items())
