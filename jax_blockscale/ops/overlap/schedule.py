"""A `Schedule` emits a region's equations, with each run of kernels as one custom call.

Operations are planned in order, and their calls are collected. XLA's equations wait until a call or a result needs
them. One that needs a result of the collected calls ends the run, and the others thus move ahead of it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_blockscale.backends import registry
from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.backends.gpu.join import Columns, Input, JoinedCall
from jax_blockscale.backends.gpu.kernel import Result
from jax_blockscale.backends.gpu.launch import launch_p
from jax_blockscale.fusion import prologue
from jax_blockscale.fusion.graph import Equation, Value, inline, located_at, ranges_taken
from jax_blockscale.ops.core.call import known_p
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport
from jax_blockscale.ops.overlap.fusers import FUSERS, REWRITES, Fused, Known, Surroundings
from jax_blockscale.ops.overlap.region import FEW_ROWS, Region, has_few_rows


@dataclasses.dataclass(frozen=True)
class _Operand:
    """An `_Operand` is a value from outside the run. Those that are views of one `source` are equal."""

    source: Value
    value: Value = dataclasses.field(compare=False)


class Schedule(Surroundings):
    def __init__(self, region: Region, site: Site) -> None:
        self._region, self._site = region, site
        self._arrays: dict[Value, Any] = {}  # what has been emitted
        self._pending: dict[Value, Result] = {}  # what the run will give
        self._same: dict[Value, Value] = {}  # from an operation's result to that of its implementation
        self._run, self._calls = JoinedCall(), 0
        self._traces: dict[Hashable, tuple[Any, list[KernelReport]]] = {}  # layers share them
        self._current: Equation  # the operation whose fuser is running

    def run(self, operands: Sequence[Any]) -> list[Any]:
        """Returns the region's results."""
        self._arrays.update(zip(self._region.inputs, operands, strict=True))
        for rewrite in REWRITES:
            rewrite(self._region, self)
        for equation in self._region.equations:
            if operation := Operation.by_primitive.get(equation.source.primitive):
                self._plan(equation, operation)
        return [*map(self._array, self._region.results)]

    def backend(self, implementation: str | None) -> FusingBackend | None:
        backend, _ = registry.choose(implementation, self._site.platform, self._site.target)
        return backend if isinstance(backend, FusingBackend) else None

    def prologue_of(self, x: Value) -> tuple[prologue.Prologue, list[Value]] | None:
        region, reader = self._region, self._current
        is_few = has_few_rows(reader.source) if reader.name in FEW_ROWS else False
        if not is_few and reader not in region.of_any_rows:
            return None
        return prologue.find(x, [reader], region.users, region.constants, self._is_computed)

    def known(self, value: Value, meaning: type[Hashable]) -> Known | None:
        while not self._is_computed(value) and (equation := value.producer):
            if equation.source.primitive is known_p and isinstance(equation.params["meaning"], meaning):
                return Known(
                    equation.params["meaning"], equation.inputs[-equation.params["arguments"] :], equation.outputs
                )
            if not equation.keeps_values:
                break
            (value,) = equation.inputs
        return None

    def _is_computed(self, value: Value) -> bool:
        return value in self._arrays or value in self._pending or value in self._same

    def _plan(self, equation: Equation, operation: Operation, may_fuse: bool = True) -> None:
        """Traces an operation's implementation, and adds its calls to the run."""
        options = dict(equation.params)
        operands, fuser = options.pop("tree").unflatten(equation.inputs), FUSERS.get(operation.primitive)
        self._current = equation
        fused = fuser(self, *operands, **options) if fuser and may_fuse else None
        fused = fused or Fused(operation.implement_trees, operands)
        inputs, tree = jax.tree.flatten(fused.operands)
        types = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs)
        if (key := (fused.implement, tree, types, *options.items())) not in self._traces:
            self._traces[key] = self._trace(functools.partial(fused.implement, **options), tree, types)
        jaxpr, reports = self._traces[key]

        results = inline(jaxpr, inputs, self._region.constant, functools.partial(self._add, equation.source))
        for value, result in zip((*equation.outputs, *fused.stored), results, strict=True):
            if value not in self._arrays:
                self._same[value] = self._region.reshaped(result, value.shape)
        for report in reports:
            names = (*fused.names, *report.fused) if report is reports[-1] else report.fused
            call = {} if report.implementation == registry.REFERENCE else {"call": self._calls}
            self._site.report(dataclasses.replace(report, fused=names, config={**report.config, **call}))

    def _trace(self, function: Callable[..., Any], tree: Any, types: Sequence[Any]) -> tuple[Any, list[KernelReport]]:
        reports: list[KernelReport] = []
        site = dataclasses.replace(self._site, observe=self._site.observe and reports.append, is_joined=True)
        return jax.make_jaxpr(lambda *leaves: function(*tree.unflatten(leaves), site=site))(*types), reports

    def _add(self, caller: JaxprEqn, source: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Takes one equation of an operation's implementation."""
        if source.primitive.name == "jit":
            return inline(source.params["jaxpr"], inputs, self._region.constant, functools.partial(self._add, caller))
        equation = Equation.of(located_at(caller, source), 0, inputs)
        if source.primitive is launch_p:
            self._join(equation)
        elif operation := Operation.by_primitive.get(source.primitive):
            self._plan(equation, operation, may_fuse=False)
        return equation.outputs

    def _join(self, equation: Equation) -> None:
        call = equation.params["call"]
        while True:
            calls, inputs = self._calls, [*map(self._input, equation.inputs)]
            if self._calls == calls and self._run.takes(call, inputs):
                break
            self._end_run()
        self._pending.update(zip(equation.outputs, self._run.add(call, inputs), strict=True))

    def _input(self, value: Value) -> Input:
        """Returns where a kernel finds `value`. If that is not among the run's results, it emits the value."""
        source, columns = self._resolved(value), None
        while source not in self._pending and (equation := source.producer):
            if not _keeps_bytes(equation) and (columns or not (columns := _columns_taken(equation, source))):
                break
            source = self._resolved(equation.inputs[0])
        if source in self._pending:
            return Input(self._pending[source], columns)
        self._array(value)
        return Input(_Operand(value if columns else source, value))

    def _resolved(self, value: Value) -> Value:
        while value in self._same:
            value = self._same[value]
        return value

    def _array(self, target: Value) -> Any:
        """Emits what `target` needs, and returns it."""
        arrays, stack = self._arrays, [self._resolved(target)]
        while stack:
            if (value := stack[-1]) in self._pending:
                self._end_run()
            elif value in self._region.constants:
                arrays[value] = self._region.constants[value]
            if value in arrays:
                stack.pop()
                continue
            equation = value.producer
            assert equation is not None
            inputs = [*map(self._resolved, equation.inputs)]
            if missing := [each for each in inputs if each not in arrays]:
                stack += missing
            else:
                with equation.location():
                    arrays.update(zip(equation.outputs, equation.bind([arrays[each] for each in inputs]), strict=True))
        return arrays[self._resolved(target)]

    def _end_run(self) -> None:
        if not self._pending:
            return
        operands = [self._arrays[self._resolved(x.value)] for x in self._run.operands if isinstance(x, _Operand)]
        results = self._run.call(self._pending.values()).emit(*operands)
        self._arrays.update(zip(self._pending, results, strict=True))
        self._run, self._pending, self._calls = JoinedCall(), {}, self._calls + 1


def _keeps_bytes(equation: Equation) -> bool:
    return equation.keeps_values or equation.name == "bitcast_convert_type"


def _columns_taken(equation: Equation, output: Value) -> Columns | None:
    """Returns which part of its input an output is, if the equation takes a range of one axis, and otherwise None."""
    if equation.name not in ("slice", "split", "unstack"):
        return None
    ranges, shape = ranges_taken(equation.source)[equation.outputs.index(output)], equation.inputs[0].shape
    cut = [axis for axis, size in enumerate(shape) if ranges[axis] != range(size)]
    if len(cut) != 1 or (taken := ranges[cut[0]]).step != 1:
        return None
    inner = math.prod(shape[cut[0] + 1 :])
    return Columns(taken.start * inner, len(taken) * inner, shape[cut[0]] * inner)
