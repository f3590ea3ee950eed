"""Plans and writes the kernels that round attention's operands to 8 bits."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.reference.attention import outliers
from jax_blockscale.reference.attention.fp8 import TILE_KEYS

_HEADERS = ["common/attention/outliers.cuh"]
_MAGNITUDES = "Magnitudes{(float*)query_norms, (Pair<float>*)tile_tops, (float*)value_tops}"
_TILE_QUERIES = 64
_SCALE_BYTES = 128  # with the padding after it


@dataclasses.dataclass(frozen=True)
class Rounded:
    """As in eight_bit.cuh, for blocks of `block_queries` that each work out `channels` of the result."""

    problem: Problem
    block_queries: int
    channels: int

    @property
    def tile_bytes(self) -> tuple[int, int, int]:
        """For a block's queries, for keys and for values."""
        size = self.problem.head_size
        keys, values = (TILE_KEYS * rows + _SCALE_BYTES for rows in (size, self.channels + 8))
        return self.block_queries * (size + 8), keys, values

    def declare(self, d: Declarations) -> str:
        """Returns the rounded tiles, for the kernel that writes them or a later one."""
        query_blocks, key_tiles = self._tiles
        query_tiles = query_blocks * self.block_queries // _TILE_QUERIES
        counts = ", ".join(d.parameters.integer(n) for n in (query_tiles, key_tiles))
        return (
            f"Rounded<F.head_size, {self.channels}>{{(RoundedQueries<F.head_size>*)queries, "
            f"(RoundedKeys<F.head_size>*)keys, (RoundedValues<{self.channels}>*)values, {counts}}}"
        )

    def kernels(self) -> list[Kernel]:
        """Returns those that come before the flash kernel."""
        kernels = [self._find_means()]
        kernels.append(self._round(kernels))
        return [*kernels, self._find_spoiled(kernels)] if self._can_spoil else kernels

    def _find_means(self) -> Kernel:
        p, d = self.problem, Declarations(self.problem)
        d.parameters.result(jax.ShapeDtypeStruct((p.batch, p.kv_heads, p.head_size), jnp.float32), "means")
        body = f"find_means({d.problem()}, {d.rows(p.call.key)}, means);"
        return _kernel("jbs_key_means", d, body, p.batch * p.kv_heads, 2 * p.head_size)

    def _round(self, earlier: list[Kernel]) -> Kernel:
        p, d, (query_blocks, key_tiles) = self.problem, Declarations(self.problem, earlier), self._tiles

        def result(name: str, dtype: jax.typing.DTypeLike, *shape: int) -> None:
            d.parameters.result(jax.ShapeDtypeStruct((p.batch, *shape), dtype), name)

        query_bytes, key_bytes, value_bytes = self.tile_bytes
        result("queries", jnp.uint8, p.heads, query_blocks, query_bytes)
        result("keys", jnp.uint8, p.kv_heads, key_tiles, key_bytes)
        result("values", jnp.uint8, p.kv_heads, key_tiles, p.head_size // self.channels, value_bytes)
        if self._can_spoil:
            result("query_norms", jnp.float32, p.heads, p.queries)
            for name, count in ("tile_tops", 2), ("value_tops", TILE_KEYS):
                result(name, jnp.float32, p.kv_heads, key_tiles, count)
        members = f"{d.problem()}, means, {self.declare(d)}, {_MAGNITUDES if self._can_spoil else '{}'}"
        body = f"Rounding<F, Bias, {self.channels}>{{{members}}}.run({', '.join(str(d.rows(x)) for x in p.call[:3])});"
        blocks = p.batch * (2 * p.kv_heads * key_tiles + p.heads * -(-query_blocks * self.block_queries // TILE_KEYS))
        return _kernel("jbs_round", d, body, blocks, 2 * p.head_size)

    def _find_spoiled(self, earlier: list[Kernel]) -> Kernel:
        p, d = self.problem, Declarations(self.problem, earlier)
        tiles = p.batch * p.heads * -(-p.queries // outliers.TILE_QUERIES)
        d.parameters.result(jax.ShapeDtypeStruct((tiles,), jnp.bool), "is_spoiled")
        key_tiles = d.parameters.integer(self._tiles[1])
        body = f"find_spoiled({d.problem()}, {_MAGNITUDES}, (RoundedKeys<F.head_size>*)keys, {key_tiles}, is_spoiled);"
        return _kernel("jbs_find_spoiled", d, body, tiles, outliers.TILE_QUERIES)

    @property
    def _can_spoil(self) -> bool:
        return outliers.can_spoil(self.problem.call, self.problem.options)

    @property
    def _tiles(self) -> tuple[int, int]:
        return -(-self.problem.queries // self.block_queries), -(-self.problem.keys // TILE_KEYS)


def _kernel(name: str, d: Declarations, body: str, blocks: int, threads: int) -> Kernel:
    return Kernel(name, _HEADERS, body, blocks, threads, d.parameters, d.features)
