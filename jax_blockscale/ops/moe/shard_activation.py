"""Defines `ShardActivation`, since a traced activation has the whole layer's shape, and a shard's is not yet known."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_blockscale.fusion.evaluate import evaluate
from jax_blockscale.fusion.labels import COLUMN, ROW
from jax_blockscale.fusion.program import ONE_COLUMN, Program
from jax_blockscale.fusion.split import Split
from jax_blockscale.ops.core.autodiff import is_traced


@functools.partial(jax.tree_util.register_dataclass, data_fields=["scalars", "slope"], meta_fields=["program"])
@dataclasses.dataclass(frozen=True)
class ShardActivation:
    """A `ShardActivation` is a program that treats every column, or every pair of columns, alike."""

    program: Program
    scalars: list[Any]  # the program's operands
    slope: ShardActivation | None = None  # the derivative, if the activation has a rule for it, as `jax.nn.relu` does

    @classmethod
    def of(cls, activation: Callable[[jax.Array], jax.Array], aval: Any, span: int) -> ShardActivation | None:
        """Traces an activation that gives a value for each `span` columns. Returns None if a shard cannot run it."""
        split = Split(activation, aval, (ROW, COLUMN), rank=2)
        if not _is_uniform(split, span):
            return None
        if not split.has_custom_derivatives:
            return cls(split.program, split.operands)
        if span != ONE_COLUMN or is_traced(split.operands):  # one slope would not be the whole derivative
            return None
        slope = Split(jax.grad(lambda y: activation(y).sum()), aval, (ROW, COLUMN), rank=2)
        if not _is_uniform(slope, span):
            return None
        return cls(split.program, split.operands, cls(slope.program, slope.operands))

    def __call__(self, y: jax.Array) -> Any:
        return evaluate(self.program, y, self.scalars, y.shape)[0] if self.slope is None else _with_slope(self, y)


def _is_uniform(split: Split, span: int) -> bool:
    program = split.program
    if not split.is_all_in_program or any(step.op == "coordinate" for step in program.steps):
        return False
    (result,) = program.results
    has_span = program.steps[result.step].span == span and not result.transposed
    return has_span and all(operand.size == 1 for operand in split.operands)


@jax.custom_jvp
def _with_slope(activation: ShardActivation, y: jax.Array) -> Any:
    return dataclasses.replace(activation, slope=None)(y)


@_with_slope.defjvp
def _with_slope_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    activation, y = primals
    hidden = _with_slope(activation, y)
    return hidden, (activation.slope(y) * tangents[1]).astype(hidden.dtype)
