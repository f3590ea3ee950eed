"""This module implements the operations that every GPU back end shares: all but matmul and attention."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import Shuffle
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.backends.gpu import moe, quantize, repack
from jax_blockscale.backends.gpu.attention import append
from jax_blockscale.backends.gpu.epilogue import apply
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.interface import (
    AttentionBackwardKernel,
    EpilogueProblem,
    MatmulArrays,
    MatmulProblem,
    MaybeKernel,
    QuantizeProblem,
    RaggedKernel,
    Unsupported,
)
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import AttentionBackward, AttentionOptions
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.problems.ragged_step import RaggedStep
from jax_blockscale.reference import exact
from jax_blockscale.reference.quantize import check_shared_scales, choose_tensor_scale
from jax_blockscale.reference.routing import DispatchOutput

CANNOT_QUANTIZE = Unsupported("the tile that suits this matmul cannot hold the quantized blocks")


class GpuBackend(abc.ABC):
    """A `GpuBackend` runs the portable kernels of cc/kernels/common. A subclass says how to launch a kernel."""

    max_plain_rows = 0

    @abc.abstractmethod
    def launch(self, *kernels: Kernel) -> Sequence[jax.Array]:
        """Compiles the kernels and runs them in one custom call. Returns the results of the last that has any."""

    def quantizes_weight(self, x_format: Format, format: Format) -> bool:
        return False

    def dgrad_unsupported_reason(self, problem: MatmulProblem) -> str | None:
        return "this GPU has no dgrad kernel"

    def plan_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> MaybeKernel[Any]:
        return lambda: problem.unflatten(self.launch(apply.kernel(problem, y, operands)))

    def plan_dispatch(
        self, x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int
    ) -> MaybeKernel[DispatchOutput]:
        return lambda: DispatchOutput(*self.launch(moe.dispatch(x, ids, offsets, experts)))

    def plan_combine(
        self, rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype
    ) -> MaybeKernel[jax.Array]:
        return lambda: self.launch(moe.combine(rows, row_indices, weights, dtype))[0]

    def plan_attention_backward(self, problem: AttentionBackward) -> AttentionBackwardKernel | Unsupported:
        return Unsupported("only NVIDIA GPUs have a backward kernel for attention")

    def plan_ragged_step(self, step: RaggedStep, options: AttentionOptions) -> RaggedKernel | Unsupported:
        return Unsupported("only NVIDIA GPUs have kernels for a whole ragged step")

    def plan_append(
        self, store: KVStore, tokens: tuple[jax.Array, jax.Array], counts: jax.Array | None
    ) -> MaybeKernel[KVStore]:
        if reason := append.unsupported_reason(store, tokens[0]):
            return Unsupported(reason)
        return lambda: append.run(self.launch, store, *tokens, counts)

    def quantize(
        self,
        problem: QuantizeProblem,
        rule: str,
        x: jax.Array,
        tensor_scale: jax.Array | str | None,
        seeds: jax.Array | None,
    ) -> Packed:
        def tile_amax() -> jax.Array:
            return exact.to_bits(self.launch(quantize.find_amax(problem, x))[0])

        check_shared_scales(problem.spec, rule, tensor_scale)
        if problem.spec.has_tensor_scale and not isinstance(tensor_scale, jax.Array):
            tensor_scale = choose_tensor_scale(tile_amax().mT, problem.spec.element, tensor_scale)
        assert not isinstance(tensor_scale, str)
        row_values = (
            exact.from_bits((tile_amax() & exact.MAGNITUDE).max(axis=1))
            if quantize.needs_row_amax(problem)
            else tensor_scale
        )
        data, scales = self.launch(quantize.quantize(problem, rule, x, row_values, seeds))
        return Packed(data[..., : problem.packed_types.data.shape[-1]], scales, tensor_scale)

    def dequantize(self, problem: QuantizeProblem, packed: Packed, limit: float) -> jax.Array:
        data = pad_to(packed.data, quantize.capacity(problem) * problem.spec.element.bits // 8)
        return self.launch(quantize.dequantize(problem, packed._replace(data=data), limit))[0]

    def repack_to_prepared(self, data: jax.Array, scale_bytes: jax.Array, shuffle: Shuffle) -> jax.Array:
        tiles = jax.ShapeDtypeStruct(prepared.tiles_shape(data, scale_bytes, shuffle), jnp.uint8)
        return self.launch(repack.kernel(shuffle, data, scale_bytes, tiles, to_prepared=True))[0]

    def repack_to_packed(self, tiles: jax.Array, shuffle: Shuffle) -> tuple[jax.Array, jax.Array]:
        types = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in prepared.rows_shapes(tiles, shuffle)]
        data, *scale_bytes = self.launch(repack.kernel(shuffle, types[0], types[1], tiles, to_prepared=False))
        return data, scale_bytes[0] if scale_bytes else data[..., :0]


class GpuMatmul(NamedTuple):
    """A `GpuMatmul` is the `MatmulKernel` of every GPU back end. They differ only in the kernels that they write."""

    backend: GpuBackend
    problem: MatmulProblem
    config: Mapping[str, Any]  # what `explain` shows
    kernels: Callable[[MatmulArrays], Sequence[Kernel]]

    def __call__(self, arrays: MatmulArrays) -> Any:
        return self.problem.epilogue.unflatten(self.backend.launch(*self.kernels(arrays)))
