"""This module defines what `overlap` asks of a back end whose custom calls it joins."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax

from jax_blockscale.backends.interface import AttentionKernel, MatmulProblem, MaybeKernel, Unsupported
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.reference.routing import DispatchOutput, TopK


@runtime_checkable
class FusingBackend(Protocol):
    """A `FusingBackend` has kernels that also do the work that comes before an operation."""

    def run_prologue(self, prologue: Prologue) -> Sequence[jax.Array]:
        """Returns a prologue's results, from a kernel of its own."""

    def takes_prologue(self, problem: MatmulProblem) -> bool:
        """Says whether the kernel for this matmul can be given a `Prologue` as its x."""

    def sums_rows(self, problem: MatmulProblem) -> bool:
        """Says whether the kernel for this matmul can take summed results and operands in its program."""

    def plan_routed_dispatch(
        self, x: jax.Array, logits: jax.Array, offsets: jax.Array, experts: int, choice: TopK
    ) -> MaybeKernel[tuple[DispatchOutput, jax.Array, jax.Array]]:
        """Plans `plan_dispatch` for the ids that `choice` makes of `logits`. It also returns those, and the weights."""

    def plan_rotating_append(
        self, store: KVStore, tokens: tuple[jax.Array, jax.Array], counts: jax.Array | None, gain: jax.Array
    ) -> MaybeKernel[KVStore]:
        """Plans `plan_append` for keys that are still to be divided by `gain`, `[batch, heads, size]`, and rotated."""

    def plan_rotating_attention(
        self, operands: AttentionOperands, options: AttentionOptions, gain: jax.Array
    ) -> AttentionKernel | Unsupported:
        """Plans `plan_attention` for queries that are still to be multiplied by their KV head's `gain`, and rotated."""
