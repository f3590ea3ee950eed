"""The fused part of an epilogue as its author wrote it, for derivatives: a program has lost custom rules."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.fusion import masking
from jax_blockscale.fusion.graph import Equation, Value, run


@dataclasses.dataclass(frozen=True)
class Replay:
    """It holds no tracer, so it may outlive the trace that made it."""

    equations: Sequence[Equation]
    arguments: Sequence[Value]  # the product, and then the tracers that the epilogue closes over
    constants: Mapping[Value, Any]
    results: Sequence[Value]
    outers: Mapping[Value, int]  # where the results have the product's rows

    def __call__(
        self, accumulator: jax.Array, traced: Sequence[jax.Array], row_mask: jax.Array | None
    ) -> list[jax.Array]:
        """With `row_mask`, the other rows are zero."""
        known = {**self.constants, **dict(zip(self.arguments, (accumulator, *traced), strict=True))}
        if row_mask is None:
            run(self.equations, known)
        else:
            masking.run(self.equations, known, self.results, self.outers, row_mask)
        return [known[value] for value in self.results]
