"""Plans and writes the kernels that round attention's operands to 8 bits."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_blockscale.backends.cuda.attention.problem import Declarations, Problem, Stage
from jax_blockscale.backends.cuda.launch import Kernel, Parameters
from jax_blockscale.reference.attention.eight_bit import TILE_KEYS

_HEADERS = ["common/attention/eight_bit.cuh"]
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

    def declare(self, parameters: Parameters, as_parameter: Callable[[jax.ShapeDtypeStruct], str]) -> str:
        p, (query_blocks, key_tiles) = self.problem, self._tiles
        shapes = (p.heads, query_blocks), (p.kv_heads, key_tiles), (p.kv_heads, key_tiles, p.head_size // self.channels)
        queries, keys, values = (
            as_parameter(jax.ShapeDtypeStruct((p.batch, *shape, size), jnp.uint8))
            for shape, size in zip(shapes, self.tile_bytes, strict=True)
        )
        counts = (
            parameters.scalars("int", [n]) for n in (query_blocks * self.block_queries // _TILE_QUERIES, key_tiles)
        )
        return (
            f"Rounded<F.head_size, {self.channels}>{{(RoundedQueries<F.head_size>*){queries}, "
            f"(RoundedKeys<F.head_size>*){keys}, (RoundedValues<{self.channels}>*){values}, {', '.join(counts)}}}"
        )

    def stages(self) -> list[Stage]:
        p, m, r = self.problem, Declarations(self.problem), Declarations(self.problem)
        means, threads = jax.ShapeDtypeStruct((p.batch, p.kv_heads, p.head_size), jnp.float32), 2 * p.head_size
        body = f"find_means({m.problem()}, {m.rows(p.call.key)}, {m.parameters.result(means)});"
        find_means = Kernel("jbs_key_means", _HEADERS, body, p.batch * p.kv_heads, threads, m.parameters, m.features)

        given = r.parameters.operand(means)
        members = f"{r.problem()}, {given}, {self.declare(r.parameters, r.parameters.result)}"
        body = f"Rounding<F, Bias, {self.channels}>{{{members}}}.run({', '.join(str(r.rows(x)) for x in p.call[:3])});"
        query_blocks, key_tiles = self._tiles
        blocks = p.batch * (2 * p.kv_heads * key_tiles + p.heads * -(-query_blocks * self.block_queries // TILE_KEYS))
        rounding = Kernel("jbs_round", _HEADERS, body, blocks, threads, r.parameters, r.features)
        return [Stage(find_means, m.arrays), Stage(rounding, r.arrays)]

    @property
    def _tiles(self) -> tuple[int, int]:
        return -(-self.problem.queries // self.block_queries), -(-self.problem.keys // TILE_KEYS)
