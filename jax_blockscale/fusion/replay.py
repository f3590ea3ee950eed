"""Derivatives use a `Replay` of an epilogue's fused part, since a `Program` has lost the custom derivative rules."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.fusion import masking
from jax_blockscale.fusion.graph import Equation, Value, run


@dataclasses.dataclass(frozen=True)
class Replay:
    """A `Replay` reruns the fused equations as traced. It holds no tracer, so it may outlive the trace that made it."""

    equations: Sequence[Equation]
    arguments: Sequence[Value]  # the accumulator, and then the tracers that the epilogue closes over
    constants: Mapping[Value, Any]
    results: Sequence[Value]
    outers: Mapping[Value, int]  # each result's `outer`, which rowwise.py defines

    def __call__(
        self, accumulator: jax.Array, traced: Sequence[jax.Array], row_mask: jax.Array | None
    ) -> list[jax.Array]:
        """Returns the results. Given a `row_mask`, they are zero in the rows where it is false."""
        known = {**self.constants, **dict(zip(self.arguments, (accumulator, *traced), strict=True))}
        if row_mask is None:
            run(self.equations, known)
        else:
            masking.run(self.equations, known, self.results, self.outers, row_mask)
        return [known[value] for value in self.results]
