"""The back end for the B200: block-scaled tensor cores for the pairs that they take, and `sm80` for everything else."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.array.bit_layouts import TILE_ROWS, Layout
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.backend import UNFUSED
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm100.matmul import codegen as source
from jax_blockscale.backends.cuda.sm100.matmul import heuristics as planning
from jax_blockscale.backends.cuda.sm100.matmul.config import Config, Formats
from jax_blockscale.backends.cuda.sm100.matmul.operands import of_product
from jax_blockscale.backends.gpu.launch import Kernel, chain
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.interface import AttentionKernel, Conversion, MatmulKernel, MatmulProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.problems.attention import Call, Options
from jax_blockscale.problems.groups import Groups, Segments


class Sm100(Sm80):
    name = "sm100"
    is_verified = False
    nominal_gpu = Gpu("B200", (10, 0), multiprocessors=148, shared_bytes=227 * 1024)
    architecture = "sm_100a"

    def gpu_refusal(self, gpu: Gpu) -> str | None:
        has_it = gpu.capability == self.nominal_gpu.capability
        return None if has_it else f"{gpu.name} does not have compute capability 10.0"

    def layout(self, x_format: Format | None, format: Format) -> Layout | None:
        return None if x_format is not None and self.takes_quantized(x_format, format) else Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return Formats(SPECS[format], SPECS[x_format]).are_native

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        if not isinstance(problem.x_type, Format):
            return super().fusion_refusal(problem)
        self._check_sizes(problem)
        return None if _plan(problem, self.gpu) else UNFUSED

    def matmul(self, problem: MatmulProblem) -> MatmulKernel:
        if not isinstance(problem.x_type, Format):
            return _Borrowed(super().matmul(problem))
        self._check_sizes(problem)
        plan = _plan(problem, self.gpu)
        assert plan is not None
        return _Matmul(self, problem, plan)

    def attention(self, call: Call, options: Options) -> AttentionKernel:
        return _Borrowed(super().attention(call, options))

    def launch_chain(self, kernels: Sequence[Kernel], operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        first, *others = kernels
        launches = [kernel.compiled(self.architecture) for kernel in others]
        return chain([first.compiled(self.architecture, makes_room=True), *launches], operands)


@functools.lru_cache(maxsize=16)  # lowering asks whether a problem fuses, and then for its kernel
def _plan(problem: MatmulProblem, gpu: Gpu) -> Plan[Config] | None:
    return planning.plan(problem, problem.options.config or planning.choose(problem, gpu), gpu.shared_bytes)


@dataclasses.dataclass(frozen=True)
class _Borrowed:
    """One of `sm80`'s kernels, which says so."""

    kernel: MatmulKernel | AttentionKernel

    @property
    def config(self) -> Mapping[str, Any]:
        return {"borrowed_from": Sm80.name, **self.kernel.config}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.kernel(*arguments, **keywords)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    backend: Sm100
    problem: MatmulProblem
    plan: Plan[Config]

    @property
    def config(self) -> Mapping[str, Any]:
        formats = Formats.of(self.problem)
        cores = {"tensor_cores": formats.kind, "architecture": self.backend.architecture}
        return {**cores, **self.plan.report, "tensor_memory_columns": self.plan.config.columns(formats)}

    def __call__(
        self,
        x: jax.Array | QuantizedArray,
        weight: Packed,
        bias: jax.Array | None,
        groups: Groups | Segments | None,
        operands: Sequence[jax.Array],
    ) -> Any:
        p, config = self.problem, self.plan.config
        tokens = x.to_packed() if isinstance(x, QuantizedArray) else self._quantized(x)
        codes = [each.codes(packed) for each, packed in zip(of_product(p, config), (weight, tokens), strict=True)]
        with_signs = codes if Formats.of(p).is_nvfp4 else [None, None]
        for_tiler = [*zip((weight.scales, tokens.scales), with_signs, strict=True), groups if p.is_m_grouped else None]
        for_product = [codes, None if p.is_m_grouped else groups]
        row_scales = None if weight.tensor_scale is None else pad_to(weight.tensor_scale, p.channel_tiles * TILE_ROWS)
        for_ending = [groups if config.split_k > 1 else None, tokens.tensor_scale, row_scales, bias, operands]
        inputs = jax.tree.leaves((for_tiler, for_product, for_ending))
        return p.epilogue.unflatten(self.backend.launch_chain(source.kernels(p, self.plan, self.backend.gpu), inputs))

    def _quantized(self, x: jax.Array) -> Packed:
        formats, (batch, tokens, depth) = Formats.of(self.problem), x.shape
        conversion = Conversion(formats.tokens, x.dtype, batch, tokens, depth, is_transposed=False)
        rule, tensor_scale = formats.tokens.scale.rules[0], "row" if formats.is_nvfp4 else None
        return self.backend.quantize(conversion, rule, x, tensor_scale, None)
