"""Times many Hopper kernels for one matmul against each other."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.harness import timing
from benchmarks.tuning import cuda_graph
from jax_blockscale.backends.gpu.kernel import Buffer
from jax_blockscale.backends.gpu.launch import CompiledKernel

_POOL_BYTES = 2 << 30  # many times L2
_GRAPH_MICROSECONDS, _MAX_CALLS = 300, 24
_CLOSE = 1.25  # kernels within this factor of the fastest are timed again, for longer


class Sweep:
    """A `Sweep` holds the pools of memory that the kernels run on.

    Any run of prepared tiles is a valid weight, so each call takes its own from one pool.
    """

    def __init__(self, format: jbs.Format, input_format: jbs.Format | None = None) -> None:
        tiles = max(jax.tree.leaves(timing.random_weight(format, 8192, 8192, input_format)), key=jnp.size)
        self._tile_bytes, self._next_tile = tiles.nbytes // 128**2, 0
        self._tiles = jnp.tile(tiles.reshape(-1), _POOL_BYTES // tiles.nbytes)
        x = jax.random.normal(jax.random.key(0), (1 << 28,), jnp.bfloat16)
        self._x = x if input_format is None else x.astype(jnp.float8_e4m3fn)
        self._scales, self._out = jnp.ones(1 << 24), jnp.zeros(_POOL_BYTES, jnp.uint8)
        jax.block_until_ready((self._tiles, self._x, self._scales, self._out))

    def microseconds(self, kernels: Sequence[CompiledKernel]) -> list[float]:
        """Returns each kernel's time per call. Those far from the fastest are timed only roughly, except the first."""
        times = cuda_graph.microseconds([self._graph(compiled, 2) for compiled in kernels], rounds=1)
        calls = min(math.ceil(_GRAPH_MICROSECONDS / min(times)), _MAX_CALLS)
        for factor, rounds in ((_CLOSE**2, 1), (_CLOSE, 5)):
            close = [index for index, time in enumerate(times) if index == 0 or time < factor * min(times)]
            graphs = [self._graph(kernels[index], calls) for index in close]
            for index, time in zip(close, cuda_graph.microseconds(graphs, rounds), strict=True):
                times[index] = time
        return times

    def _graph(self, compiled: CompiledKernel, calls: int) -> cuda_graph.Graph:
        (x, *others), (out,) = compiled.kernel.parameters.operands.values(), compiled.kernel.results
        return cuda_graph.Graph(
            compiled,
            [[_within(self._x, x), *map(self._operand, others), _within(self._out, out)] for _ in range(calls)],
        )

    def _operand(self, array: Buffer) -> int:
        """Returns the address of a weight's tiles, which moves on through the pool, or that of some scales."""
        if array.dtype != jnp.uint8:
            return _within(self._scales, array)
        count = array.size // self._tile_bytes
        first = self._next_tile if (self._next_tile + count) * self._tile_bytes <= self._tiles.size else 0
        self._next_tile = first + count
        return _within(self._tiles, array, first * self._tile_bytes)


def _within(pool: jax.Array, array: Buffer, offset: int = 0) -> int:
    if offset + array.size * array.dtype.itemsize > pool.nbytes:
        raise SystemExit(f"an array of {array.shape} is too large for this benchmark")
    return int(pool.unsafe_buffer_pointer()) + offset
