"""This module plans and writes the kernels that quantize attention's operands to 8 bits, and that flag outliers."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.reference.attention import outliers
from jax_blockscale.reference.attention.fp8 import TILE_KEYS

_HEADERS = ["common/attention/outliers.cuh"]
_MAGNITUDES = "Magnitudes{(float*)query_norms, (Pair<float>*)tile_amax, (float*)value_amax}"
_TILE_QUERIES = 64
_SCALE_BYTES = 128  # a tile's scale, with the padding after it


@dataclasses.dataclass(frozen=True)
class QuantizedQkv:
    """`QuantizedQkv` describes the quantized tiles of quantize_qkv.cuh.

    They are for a flash kernel whose work tiles have `block_queries` queries and `channels` channels of the result.
    """

    problem: Problem
    block_queries: int
    channels: int

    @property
    def tile_bytes(self) -> tuple[int, int, int]:
        """Returns the bytes of a work tile's queries, of a tile of keys, and of a tile of values."""
        size = self.problem.head_size
        keys, values = (TILE_KEYS * rows + _SCALE_BYTES for rows in (size, self.channels + 8))
        return self.block_queries * (size + 8), keys, values

    def declare(self, d: Declarations) -> str:
        """Returns the C++ `QuantizedQkv`, for the kernel that writes the tiles or for a later one."""
        query_blocks, key_tiles = self._tiles
        query_tiles = query_blocks * self.block_queries // _TILE_QUERIES
        counts = ", ".join(d.parameters.integer(n) for n in (query_tiles, key_tiles))
        return (
            f"QuantizedQkv<F.head_size, {self.channels}>{{(QuantizedQueries<F.head_size>*)queries, "
            f"(QuantizedKeys<F.head_size>*)keys, (QuantizedValues<{self.channels}>*)values, {counts}}}"
        )

    def kernels(self) -> list[Kernel]:
        """Returns the kernels that come before the flash kernel."""
        kernels = [self._find_means()]
        kernels.append(self._quantize(kernels))
        return [*kernels, self._flag_outlier_tiles(kernels)] if self._may_need_recompute else kernels

    def _find_means(self) -> Kernel:
        p, d = self.problem, Declarations(self.problem)
        d.parameters.result(jax.ShapeDtypeStruct((p.batch, p.kv_heads, p.head_size), jnp.float32), "means")
        body = f"find_means({d.problem()}, {d.reader(p.operands.key)}, means);"
        return _kernel("jbs_key_means", d, body, p.batch * p.kv_heads, 2 * p.head_size)

    def _quantize(self, earlier: list[Kernel]) -> Kernel:
        p, d, (query_blocks, key_tiles) = self.problem, Declarations(self.problem, earlier), self._tiles

        def result(name: str, dtype: jax.typing.DTypeLike, *shape: int) -> None:
            d.parameters.result(jax.ShapeDtypeStruct((p.batch, *shape), dtype), name)

        query_bytes, key_bytes, value_bytes = self.tile_bytes
        result("queries", jnp.uint8, p.heads, query_blocks, query_bytes)
        result("keys", jnp.uint8, p.kv_heads, key_tiles, key_bytes)
        result("values", jnp.uint8, p.kv_heads, key_tiles, p.head_size // self.channels, value_bytes)
        if self._may_need_recompute:
            result("query_norms", jnp.float32, p.heads, p.queries)
            for name, count in ("tile_amax", 2), ("value_amax", TILE_KEYS):
                result(name, jnp.float32, p.kv_heads, key_tiles, count)
        members = f"{d.problem()}, means, {self.declare(d)}, {_MAGNITUDES if self._may_need_recompute else '{}'}"
        readers = ", ".join(str(d.reader(x)) for x in p.operands[:3])
        body = f"QuantizeQkv<F, Bias, {self.channels}>{{{members}}}.run({readers});"
        blocks = p.batch * (2 * p.kv_heads * key_tiles + p.heads * -(-query_blocks * self.block_queries // TILE_KEYS))
        return _kernel("jbs_attention_quantize", d, body, blocks, 2 * p.head_size)

    def _flag_outlier_tiles(self, earlier: list[Kernel]) -> Kernel:
        p, d = self.problem, Declarations(self.problem, earlier)
        tiles = p.batch * p.heads * -(-p.queries // outliers.TILE_QUERIES)
        d.parameters.result(jax.ShapeDtypeStruct((tiles,), jnp.bool), "needs_recompute")
        key_tiles = d.parameters.integer(self._tiles[1])
        keys = "(QuantizedKeys<F.head_size>*)keys"
        body = f"flag_outlier_tiles({d.problem()}, {_MAGNITUDES}, {keys}, {key_tiles}, needs_recompute);"
        return _kernel("jbs_flag_outliers", d, body, tiles, outliers.TILE_QUERIES)

    @property
    def _may_need_recompute(self) -> bool:
        return outliers.may_need_recompute(self.problem.operands, self.problem.options)

    @property
    def _tiles(self) -> tuple[int, int]:
        """Returns the numbers of blocks of queries and of tiles of keys, in one head of a sequence."""
        return -(-self.problem.queries // self.block_queries), -(-self.problem.keys // TILE_KEYS)


def _kernel(name: str, d: Declarations, body: str, blocks: int, threads: int) -> Kernel:
    return Kernel(name, _HEADERS, body, blocks, threads, d.parameters, d.features)
