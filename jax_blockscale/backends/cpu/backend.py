"""This module defines the CPU back end, which calls the threaded C++ kernels in cc/cpu."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import TILE_K, Layout, Shuffle
from jax_blockscale.array.packed import Packed, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import native
from jax_blockscale.backends.activations import packed_activations
from jax_blockscale.backends.cpu.attention import CpuAttention
from jax_blockscale.backends.interface import (
    EpilogueProblem,
    MatmulArrays,
    MatmulProblem,
    QuantizeProblem,
    Unsupported,
)
from jax_blockscale.formats import RULES, SPECS, Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.problems.attention import AttentionBackward, AttentionOperands, AttentionOptions
from jax_blockscale.problems.groups import Groups, Segments, group_bounds
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.problems.ragged_step import RaggedStep
from jax_blockscale.reference import exact
from jax_blockscale.reference.quantize import check_shared_scales, default_tensor_scale

_LEFT_TO_XLA = Unsupported("on a CPU, XLA runs this")


class Cpu:
    """`Cpu` has kernels for every format and every type of activation. XLA runs epilogues, MoE routing and appends."""

    name = "cpu"
    platform = "cpu"
    is_verified = True
    max_split_k: int | None = None
    has_plain_kernel = False
    has_integer_kernel = True
    max_plain_rows = 0

    def unavailable(self, assume_hardware: bool) -> None:
        return None

    def layout(self, x_format: Format | None, format: Format) -> Layout:
        return Layout.LANES

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return x_format is Format.MXINT8 and SPECS[format].element.bits == 4

    def quantizes_weight(self, x_format: Format, format: Format) -> bool:
        return False

    def dgrad_unsupported_reason(self, problem: MatmulProblem) -> str | None:
        return "the CPU has no dgrad kernel"

    def plan_matmul(self, problem: MatmulProblem) -> "_Matmul | Unsupported":
        if problem.epilogue.program != Program.cast(FLOAT32):
            return Unsupported("on a CPU, XLA runs the epilogue after the matmul")
        return _Matmul(self, problem)

    def plan_attention(self, operands: AttentionOperands, options: AttentionOptions) -> CpuAttention:
        return CpuAttention(operands, options)

    def plan_attention_backward(self, problem: AttentionBackward) -> Unsupported:
        return Unsupported("only NVIDIA GPUs have a backward kernel for attention")

    def plan_ragged_step(self, step: RaggedStep, options: AttentionOptions) -> Unsupported:
        return _LEFT_TO_XLA

    def plan_append(self, store: KVStore, tokens: tuple[jax.Array, jax.Array], counts: jax.Array | None) -> Unsupported:
        return _LEFT_TO_XLA

    def plan_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> Unsupported:
        return _LEFT_TO_XLA

    def plan_dispatch(self, x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int) -> Unsupported:
        return _LEFT_TO_XLA

    def plan_combine(self, rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype) -> Unsupported:
        return _LEFT_TO_XLA

    def quantize(
        self,
        problem: QuantizeProblem,
        rule: str,
        x: jax.Array,
        tensor_scale: jax.Array | str | None,
        seeds: jax.Array | None,
    ) -> Packed:
        check_shared_scales(problem.spec, rule, tensor_scale)
        if problem.spec.has_tensor_scale and not isinstance(tensor_scale, jax.Array):
            by_rows = exact.transpose(x) if problem.is_transposed else x
            tensor_scale = default_tensor_scale(by_rows, problem.spec, tensor_scale)
        assert not isinstance(tensor_scale, str)
        call = jax.ffi.ffi_call(native.CPU_QUANTIZE, problem.packed_types[:2])
        optional = (native.or_empty(tensor_scale, jnp.float32), native.or_empty(seeds, jnp.uint32))
        data, scales = call(x, *optional, rule=np.int32(RULES.index(rule)), **_format_attributes(problem))
        return Packed(data, scales, tensor_scale)

    def dequantize(self, problem: QuantizeProblem, packed: Packed, limit: float) -> jax.Array:
        call = jax.ffi.ffi_call(native.CPU_DEQUANTIZE, problem.plain_type)
        return call(
            packed.data,
            packed.scales,
            native.or_empty(packed.tensor_scale, jnp.float32),
            limit=np.float32(limit),
            **_format_attributes(problem),
        )

    def repack_to_prepared(self, data: jax.Array, scale_bytes: jax.Array, shuffle: Shuffle) -> jax.Array:
        tiles = jax.ShapeDtypeStruct(prepared.tiles_shape(data, scale_bytes, shuffle), jnp.uint8)
        return jax.ffi.ffi_call(native.CPU_REPACK_TO_PREPARED, tiles)(data, scale_bytes, **_shuffle_attributes(shuffle))

    def repack_to_packed(self, tiles: jax.Array, shuffle: Shuffle) -> tuple[jax.Array, jax.Array]:
        types = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in prepared.rows_shapes(tiles, shuffle)]
        data, scale_bytes = jax.ffi.ffi_call(native.CPU_REPACK_TO_PACKED, types)(tiles, **_shuffle_attributes(shuffle))
        return data, scale_bytes


def _format_attributes(problem: QuantizeProblem) -> dict[str, Any]:
    spec = problem.spec
    format = {
        "scale": np.int32(spec.scale.number),
        "block": np.int64(spec.block_length(problem.length)),
        "block_rows": np.int64(spec.block_rows),
        "is_transposed": problem.is_transposed,
    }
    return {"format": format, "encoding": np.array([*spec.element.fields.values()], np.int32)}


def _shuffle_attributes(shuffle: Shuffle) -> dict[str, Any]:
    moves = np.array(shuffle.moves, np.uint32).ravel()
    return {"words": np.int32(shuffle.words), "interleaved": np.int32(shuffle.interleaved), "moves": moves}


@dataclasses.dataclass(frozen=True)
class _Matmul:
    """A `_Matmul` is a planned matmul on the CPU, whose result is float32. Calling it emits the FFI call."""

    backend: Cpu
    problem: MatmulProblem

    @property
    def config(self) -> Mapping[str, Any]:
        return {"level": native.cpu_isa()}

    def __call__(self, arrays: MatmulArrays) -> Any:
        x, weight, bias, groups, *_ = arrays
        matrices, n = self.problem.matrices, self.problem.n
        spec, k_tiles = self.problem.spec, weight.tiles.shape[-2]
        row_scales, given_scales = weight.floats()
        float_scales = jnp.zeros((matrices, n, 0), jnp.float32)
        if spec.has_float_scales:
            assert given_scales is not None
            float_scales = scales_by_row(given_scales, spec.block_rows, n)
        if spec.block is None:  # a block is a whole row, so `row_scales` already holds its scale
            float_scales = jnp.ones_like(float_scales)

        call = jax.ffi.ffi_call(native.CPU_MATMUL, jax.ShapeDtypeStruct(self.problem.out_shape, jnp.float32))
        out = call(
            *self._activations(x),
            weight.tiles,
            float_scales,
            row_scales,
            native.or_empty(bias, jnp.float32, rank=2),
            *self._group_bounds(groups),
            self._k_ranges(groups),
            encoding=np.array([*spec.element.fields.values()], np.int32),
            scale=np.int32(spec.scale.number),
            tiles_per_float_scale=np.int64(k_tiles if spec.block is None else -(-spec.block // TILE_K)),
            **self._integer_attributes(),
        )
        epilogue = self.problem.epilogue
        order = (*epilogue.batch_axes, *epilogue.m_axes, len(epilogue.shape) - 1)
        return [out.reshape([epilogue.shape[axis] for axis in order]).transpose(np.argsort(order))]

    def _integer_attributes(self) -> dict[str, bool]:
        """Returns the attributes that only a call with an integer weight has."""
        spec = self.problem.spec
        if not spec.is_integer:
            return {}
        return {
            "sides_share_scale": spec.blocks(TILE_K) == 1,
            "has_zero_points": spec.has_zero_points,
            "may_round_weight": not self.problem.options.is_highest,
        }

    def _activations(self, x: jax.Array | QuantizedArray) -> tuple[jax.Array, jax.Array]:
        """Returns plain values with empty scales, or mxint8 codes with their scales."""
        if self.problem.x_format is not None:
            return packed_activations(self.backend, x, self.problem.x_format)[:2]
        assert not isinstance(x, QuantizedArray)
        return x, native.or_empty(None, jnp.uint8, rank=3)

    def _group_bounds(self, groups: Groups | Segments | None) -> tuple[jax.Array, jax.Array]:
        """Returns, for each member of the batch, the row bounds of its groups and the first group's matrix."""
        batch, m, _ = self.problem.out_shape
        if not isinstance(groups, Groups):
            matrices = jnp.zeros(batch, jnp.int32) if self.problem.is_k_grouped else jnp.arange(batch, dtype=jnp.int32)
            return jnp.tile(jnp.array([[0, m]], jnp.int32), (batch, 1)), matrices
        experts = self.problem.group_counts.experts
        return group_bounds(groups.sizes, groups.offsets, experts, m), groups.stacks * experts

    def _k_ranges(self, groups: Groups | Segments | None) -> jax.Array:
        """Returns, for each member of the batch, the tiles of K at which it starts and ends."""
        if isinstance(groups, Segments):
            return groups.spans(self.problem.k) // TILE_K
        return jnp.tile(jnp.array([[0, self.problem.k_tiles]], jnp.int32), (self.problem.batch, 1))
