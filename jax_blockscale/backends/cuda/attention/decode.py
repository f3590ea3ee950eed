"""This module plans and writes the split-KV kernels for attention with few queries."""

import dataclasses

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention import merge
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention import append, rotation
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel, Pdl
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.formats import SPECS
from jax_blockscale.problems.attention import KVArray

_HEADERS = ["common/attention/decode.cuh"]
_SM_REGISTERS = 1 << 16
_UNSPLIT_ROUNDS = 4  # a CTA's warps take this many steps each in about the time that the merge kernel costs
_PAIRED_KEYS = 2048


@dataclasses.dataclass(frozen=True)
class Config:
    """A `Config` is the shape of the decode kernel, whose terms cc/kernels/common/attention/decode.cuh defines."""

    warps: int
    key_tiles: int  # the tiles of 16 keys in a warp's step
    query_tiles: int  # the tiles of 8 query rows in a CTA
    resident_blocks: int  # the CTAs on an SM, which sets a thread's registers
    splits: int  # the splits of the whole batch's keys; zero leaves each sequence whole
    cluster: int = 1  # the CTAs that share a whole sequence

    @property
    def round_keys(self) -> int:
        """Returns the keys in one step of all the warps that share a sequence."""
        return 16 * self.key_tiles * self.warps * self.cluster

    def kernels(self, problem: Problem, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
        """Returns the `earlier` kernels of the call, the decode kernel, and the merge kernel if the keys are split."""
        kernels = [*earlier, _decode_kernel(problem, self, earlier)]
        if self.splits:
            kernels.append(merge.kernel(problem, self.splits, 16 * self.key_tiles, self.warps, gpu, kernels))
        return kernels


def entry_queries(problem: Problem) -> int:
    """Returns how many queries of a ragged step's entry fit in one CTA.

    A second tile of query rows slows a sequence that has one query, so it is only for steps that verify drafts.
    """
    has_drafts = problem.operands.mask is not None and _has_room_for_two_tiles(problem)
    return max((16 if has_drafts else 8) * problem.kv_heads // problem.heads, 1)


def _has_room_for_two_tiles(problem: Problem) -> bool:
    return problem.value_size < 256


def choose(problem: Problem, gpu: Gpu) -> Config:
    """Chooses the shape from an estimate of a thread's registers, and then enough splits to fill the SMs."""
    size, operands = problem.value_size, problem.operands
    tiles = 2 if problem.query_rows > 8 and _has_room_for_two_tiles(problem) else 1
    tile_registers = (problem.head_size * _bits(operands.key) + size * _bits(operands.value)) // 64
    key_tiles = 2 if tile_registers <= 16 else 1
    registers = max(key_tiles * tile_registers + tiles * (size // 4 + 8 * problem.terms) + 48 + 8 * problem.terms, 128)
    warps = 8 if registers == 128 else 4  # eight warps' results then fit in static shared memory too
    config = Config(warps, key_tiles, tiles, max(_SM_REGISTERS // (32 * warps * registers), 2), splits=0)
    if problem.visible_keys(problem.queries) <= _UNSPLIT_ROUNDS * config.round_keys:
        return config
    slots, each = gpu.multiprocessors * config.resident_blocks, split_blocks(problem, config)
    return _in_clusters(problem, config, gpu) or dataclasses.replace(config, splits=merge.splits_to_fill(slots, each))


def _in_clusters(problem: Problem, config: Config, gpu: Gpu) -> Config | None:
    """Returns a shape that needs no merge kernel, or None. It cannot balance the sequences, so they must be short."""
    # With more terms or larger results, static shared memory has no room for a cluster's partials.
    fits = problem.terms == 1 and config.query_tiles * problem.value_size <= 128
    if gpu.capability != (9, 0) or problem.options.is_ragged or not fits:
        return None
    clusters, keys = problem.batch * split_blocks(problem, config), problem.visible_keys(problem.queries)
    for size in 8, 4:
        alone = dataclasses.replace(config, cluster=size, warps=8, resident_blocks=1)
        if clusters <= gpu.clusters_at_once(size) and keys <= _UNSPLIT_ROUNDS * alone.round_keys:
            return alone
    # Pairs fill the GPU where there is about one for each SM.
    paired = dataclasses.replace(config, cluster=2, warps=config.warps * config.resident_blocks // 2, resident_blocks=2)
    return paired if 0.9 <= clusters / gpu.multiprocessors <= 1 and keys <= _PAIRED_KEYS else None


def split_blocks(problem: Problem, config: Config) -> int:
    """Returns the number of CTAs that work on one split."""
    return problem.kv_heads * ceil_div(problem.query_rows, 8 * config.query_tiles)


def _bits(kv: KVArray) -> int:
    return SPECS[kv.format].element.bits if isinstance(kv, QuantizedArray) else 8 * kv.dtype.itemsize


def _decode_kernel(problem: Problem, c: Config, earlier: list[Kernel]) -> Kernel:
    d, operands = Declarations(problem, earlier), problem.operands
    arguments = (
        d.problem(),
        d.parameters.pitched_operand(operands.query, problem.heads * problem.head_size),
        str(rotation.declare(d.parameters, problem.query_gain, divides=False)),
        str(d.reader(operands.key)),
        str(d.reader(operands.value, problem.value_size)),
        d.parameters.integer(c.splits),
        d.parameters.is_complete() if problem.batch * problem.kv_heads <= append.FEW_HEADS else d.parameters.integer(0),
        d.results(),
        merge.declare_partials(d, problem, c.splits),
    )
    shape = f"DecodeConfig{cpp.from_fields(c, ('warps', 'key_tiles', 'query_tiles', 'cluster'))}"
    body = f"decode<{shape}, {problem.mma_dtype.name}>({', '.join(arguments)});"
    return Kernel(
        "jbs_decode",
        _HEADERS,
        body,
        blocks=(c.splits or problem.sequences) * split_blocks(problem, c) * c.cluster,
        threads=32 * c.warps,
        parameters=d.parameters,
        preamble=d.features,
        resident_blocks=c.resident_blocks,
        cluster_blocks=c.cluster,
        pdl=Pdl.NONE if problem.options.is_ragged else Pdl.WAITS_FIRST,
    )
