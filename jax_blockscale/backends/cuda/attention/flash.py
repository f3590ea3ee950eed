"""This module has what the flash kernels' plans share: the work tiles of cc/kernels/common/attention/scheduler.cuh."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.packed import split_last
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div

_SEGMENT_TILE = 128  # the keys whose segment ids are summarised together


@dataclasses.dataclass(frozen=True)
class FlashConfig(abc.ABC):
    """A `FlashConfig` is the shape of a flash kernel. Each architecture's subclass adds its own fields."""

    keys: int  # the keys in a tile
    channels: int  # the result's channels in a work tile

    @property
    @abc.abstractmethod
    def queries(self) -> int:
        """Returns the number of queries in a work tile."""

    @abc.abstractmethod
    def kernels(self, problem: Problem, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
        """Returns the `earlier` kernels of the call, and then this config's own."""

    @property
    def initializer(self) -> str:
        """Returns the initialiser of the C++ `FlashConfig`, which has the same fields."""
        return cpp.designated(**dataclasses.asdict(self))

    def work_count(self, problem: Problem) -> int:
        """Returns the number of work tiles."""
        channel_splits = problem.value_size // self.channels
        return problem.batch * problem.heads * channel_splits * ceil_div(problem.queries, self.queries)

    def declare_scheduler(self, d: Declarations, problem: Problem, pairs: str) -> str:
        """Returns the `Scheduler` of scheduler.cuh, for a kernel that has defined `problem`."""
        spans, is_recompute = d.parameters.operand(_segment_spans(problem, self.queries)), problem.is_recompute
        members = f"problem, (const Pair<int>*){spans}, {pairs}, {'needs_recompute' if is_recompute else 'nullptr'}"
        return f"Scheduler<C, F, Bias, {int(is_recompute)}>{{{members}}}"


def _segment_spans(problem: Problem, tile_queries: int) -> jax.Array | None:
    """Returns, for each tile of queries, the span of keys outside which none has a segment id of that tile's.

    The span runs from the first to the last tile of keys whose range of ids meets that of the queries.
    """
    queries, keys = problem.operands.query_segments, problem.operands.key_segments
    if queries is None or keys is None:
        return None

    def ranges(ids: jax.Array, tile: int) -> tuple[jax.Array, jax.Array]:
        tiles = split_last(jnp.pad(ids, ((0, 0), (0, -ids.shape[1] % tile)), mode="edge"), tile)
        return tiles.min(axis=-1), tiles.max(axis=-1)

    (least, greatest), (key_least, key_greatest) = ranges(queries, tile_queries), ranges(keys, _SEGMENT_TILE)
    meets = (least[..., None] <= key_greatest[:, None]) & (key_least[:, None] <= greatest[..., None])
    starts = lax.broadcasted_iota(jnp.int32, meets.shape, 2) * _SEGMENT_TILE
    first, end = jnp.where(meets, starts, problem.keys).min(axis=-1), (meets * (starts + _SEGMENT_TILE)).max(axis=-1)
    return jnp.stack([first, end], axis=-1)
