"""A *fuser* lets an operation under `overlap` compute one of its operands in its own kernel.

Each operation's module registers its own. The operands that a fuser sees and returns have `Value`s as their leaves.
A *rewrite* comes before the fusers, and may move work from one operation to another.
"""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Primitive

from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.fusion.graph import Value
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.ops.overlap.region import Region
from jax_blockscale.reference.attention.rotation import Rotation


class Fused(NamedTuple):
    """A `Fused` replaces an operation by `implement(*operands, **options, site)`, with the operation's own options.

    That function is the same for every layer. It returns the operation's results, and then the arrays of `stored`.
    """

    implement: Callable[..., Any]
    operands: tuple[Any, ...]
    names: tuple[str, ...] = ()  # what `explain` adds to the operation's report
    stored: Sequence[Value] = ()


class Known(NamedTuple):
    """A `Known` is a call of `known_as`."""

    meaning: Any
    arguments: Sequence[Value]
    results: Sequence[Value]


class Surroundings(abc.ABC):
    """`Surroundings` tells a fuser how its operation's operands are computed."""

    @abc.abstractmethod
    def backend(self, implementation: str | None) -> FusingBackend | None:
        """Returns the back end that runs an operation, if it is one that fuses."""

    @abc.abstractmethod
    def prologue_of(self, x: Value) -> tuple[Prologue, list[Value]] | None:
        """Returns what `fusion.prologue.find` does for a matmul's activations, or None if it has too many rows."""

    @abc.abstractmethod
    def known(self, value: Value, meaning: type[Hashable]) -> Known | None:
        """Returns the call with this type of meaning that is still to compute `value`, or a reshape of it."""

    def before_rotation(self, rows: Value, divides: bool, kv_heads: int) -> Sequence[Value] | None:
        """Returns the rows and the gains that a cache's `Rotation` is still to turn into `rows`, or None."""
        known = self.known(rows, Rotation)
        if known is None or known.meaning.divides != divides or len(rows.shape) != 4:
            return None
        shapes = [rows.shape, (rows.shape[0], kv_heads, rows.shape[-1])]
        return known.arguments if [value.shape for value in known.arguments] == shapes else None


FUSERS: dict[Primitive, Callable[..., Fused | None]] = {}  # each takes the surroundings, the operands and the options
REWRITES: list[Callable[[Region, Surroundings], None]] = []
