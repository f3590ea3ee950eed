"""The fused part of an epilogue as its author wrote it, for derivatives: a program has lost custom rules."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.fusion.graph import Equation, Value, run
from jax_blockscale.fusion.labels import ROW, Labels


@dataclasses.dataclass(frozen=True)
class Replay:
    """It holds no tracer, so it may outlive the trace that made it."""

    equations: Sequence[Equation]
    arguments: Sequence[Value]  # the product, and then the tracers that the epilogue closes over
    constants: Mapping[Value, Any]
    results: Sequence[tuple[Value, Labels]]

    def __call__(self, product: jax.Array, traced: Sequence[jax.Array], keeps: jax.Array | None) -> list[jax.Array]:
        """With `keeps`, the other rows are zero."""
        known = {**self.constants, **dict(zip(self.arguments, (product, *traced), strict=True))}
        run(self.equations, known)
        if keeps is None:
            return [known[value] for value, _ in self.results]
        return [
            jnp.where(
                keeps.reshape([len(keeps) if x == ROW else 1 for x in labels]),
                known[value],
                jnp.zeros((), value.aval.dtype),
            )
            for value, labels in self.results
        ]
