"""Reduces any matmul to the one that kernels run: `[B or 1, M, K]` by prepared `[B, K, N]`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array.layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, EpilogueProblem, MatmulKernel, MatmulOptions, MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops import conversion_lowering, epilogue_lowering
from jax_blockscale.ops.epilogue_lowering import describe, whole_shape
from jax_blockscale.ops.primitive import Site
from jax_blockscale.ops.report import KernelReport
from jax_blockscale.reference import matmul as reference
from jax_blockscale.reference.dequantize import factor

Operand = jax.Array | QuantizedArray

_ALL_PLAIN = "neither operand is quantized"


def check_named(x: Operand, w: Operand, options: MatmulOptions) -> None:
    """Raises, while tracing, if the named implementation has no kernel for these operands."""
    if (backend := registry.BACKENDS.get(options.implementation or "")) is not None:
        backend.check(options)
        if not _has_quantized(x, w, options):
            raise ValueError(f"implementation={backend.name!r} cannot run this matmul: {_ALL_PLAIN}")


def implement(
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    *operands: jax.Array,
    program: Program,
    options: MatmulOptions,
    site: Site,
) -> Any:
    """All operands have one rank, and broadcast."""
    backend = _choose(x, w, program, options, site)
    layout = _layout(backend, x, w, options)
    if options.input_format is not None and layout is Layout.BF16:
        assert not isinstance(x, QuantizedArray)
        x = conversion_lowering.quantize(backend, x, options.input_format, tensor_scale="row")
    # A kernel adds a bias that goes with the weight's columns, unless a scale of x is left to apply first.
    is_finished = isinstance(w, QuantizedArray) and (layout is Layout.FP8 or not isinstance(x, QuantizedArray))
    if bias is not None and not (backend and is_finished and _is_per_channel(bias, w)):
        program, operands, bias = program.preceded_by("add", bias, "bias"), (*operands, bias), None
    if backend is None:
        return epilogue_lowering.apply(None, reference.matmul(x, w), operands, program)

    described = {"x": describe(x), "w": describe(w)}
    if is_swapped := not isinstance(w, QuantizedArray):
        x, w = w.mT, x.mT
    assert isinstance(w, QuantizedArray)
    if isinstance(x, QuantizedArray):
        x = conversion_lowering.lay_out(backend, x, None)
    if isinstance(x, QuantizedArray) and layout is Layout.BF16:
        x, scale = factor(x)
        program, operands = program.preceded_by("mul", scale, "scale of x"), (*operands, scale)
    was_prepared, w = w._layout == layout, conversion_lowering.lay_out(backend, w, layout)

    call = _Call(x, _format_of(x, options) if layout is Layout.FP8 else None, w, bias, options)
    obstacle: str | None
    if is_swapped:
        obstacle = "the kernel computes the transposed product"
    elif whole_shape(call.shape, operands) != call.shape:
        obstacle = "one product serves several mapped operands"
    else:
        obstacle = backend.fusion_refusal(call.problem(program, operands))

    in_kernel = (Program.cast(FLOAT32), ()) if obstacle else (program, operands)
    kernel = backend.matmul(call.problem(*in_kernel))
    fused = ("bias",) * (bias is not None) + in_kernel[0].names
    outside = [f"{', '.join(program.names)}: {obstacle}"] if obstacle and program.names else []
    config = {**described, "prepared": was_prepared, **kernel.config}
    site.report(KernelReport("matmul", backend.name, fused, config, (*outside, *program.outside)))

    results = call.run(kernel, in_kernel[1])
    if not obstacle:
        return results
    return epilogue_lowering.apply(backend, results[0].mT if is_swapped else results[0], operands, program)


@dataclasses.dataclass(frozen=True)
class _Call:
    """Batch axes that share a weight become more rows of `x`, so the weight is neither copied nor moved."""

    x: Operand
    x_format: Format | None  # for 8-bit tensor cores; the kernel quantizes x if it is still plain
    w: QuantizedArray
    bias: jax.Array | None
    options: MatmulOptions

    @property
    def shape(self) -> tuple[int, ...]:
        return (*jnp.broadcast_shapes(self.x.shape[:-2], self.w.shape[:-2]), self.x.shape[-2], self.w.shape[-1])

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.w.shape[:-2]) if size != 1)

    @property
    def x_is_batched(self) -> bool:
        return any(self.x.shape[axis] != 1 for axis in self.batch_axes)

    def problem(self, program: Program, operands: Sequence[jax.Array]) -> MatmulProblem:
        epilogue = EpilogueProblem.of(program, self.shape, self.batch_axes, operands)
        bias_dtype = None if self.bias is None else self.bias.dtype
        x_type, depth = self.x_format or self.x.dtype, self.w.shape[-2]
        return MatmulProblem(x_type, self.w.format, depth, self.x_is_batched, bias_dtype, epilogue, self.options)

    def run(self, kernel: MatmulKernel, operands: Sequence[jax.Array]) -> Any:
        *w_batch, _, n = self.w.shape
        batch, x = math.prod(w_batch), jax.tree.map(self._as_tokens, self.x)
        weight = jax.tree.map(lambda leaf: leaf.reshape(batch, *leaf.shape[len(w_batch) :]), self.w)
        bias = None if self.bias is None else jnp.broadcast_to(self.bias, (*w_batch, 1, n)).reshape(batch, n)
        return kernel(x, weight._storage, bias, operands)

    def _as_tokens(self, leaf: jax.Array) -> jax.Array:
        """`[batch or 1, tokens, last]`, for x or any leaf of it."""
        leaf = jnp.broadcast_to(leaf, (*self.shape[:-1], leaf.shape[-1])) if self.x_is_batched else leaf
        batch = math.prod(self.w.shape[:-2]) if self.x_is_batched else 1
        return jnp.moveaxis(leaf, self.batch_axes, range(len(self.batch_axes))).reshape(batch, -1, leaf.shape[-1])


def _choose(x: Operand, w: Operand, program: Program, options: MatmulOptions, site: Site) -> Backend | None:
    """The back end whose kernel runs this product, or None for the reference."""
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if _has_quantized(x, w, options):
        site.warn_of_fallback(reason)
    elif backend is not None:
        backend, reason = None, _ALL_PLAIN
    if backend is not None:
        backend.check(options)
    if 0 in (*x.shape, *w.shape):
        backend, reason = None, "an operand is empty"
    if backend is None:
        config = {"x": describe(x), "w": describe(w)} | ({"reason": reason} if reason else {})
        site.report(KernelReport("matmul", registry.REFERENCE, (), config, program.outside))
    elif options.input_format is not None:
        site.report(KernelReport("quantize", backend.name, (), {"x": describe(x), "format": options.input_format}))
    return backend


def _has_quantized(x: Operand, w: Operand, options: MatmulOptions) -> bool:
    return isinstance(x, QuantizedArray) or isinstance(w, QuantizedArray) or options.input_format is not None


def _layout(backend: Backend | None, x: Operand, w: Operand, options: MatmulOptions) -> Layout:
    if backend and isinstance(w, QuantizedArray) and not options.is_highest:
        return backend.layout(_format_of(x, options), w.format)
    return Layout.BF16


def _format_of(x: Operand, options: MatmulOptions) -> Format | None:
    return x.format if isinstance(x, QuantizedArray) else options.input_format


def _is_per_channel(bias: jax.Array, w: Operand) -> bool:
    """Whether `bias` varies only where the weight does."""
    return all(n in (1, m) for n, m in zip(bias.shape, (*w.shape[:-2], 1, w.shape[-1]), strict=True))
