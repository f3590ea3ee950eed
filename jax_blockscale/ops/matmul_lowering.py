"""Reduces any matmul to the one that kernels run: plain `[B or 1, M, K]` by prepared `[B, K, N]`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, EpilogueProblem, MatmulKernel, MatmulOptions, MatmulProblem
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops import epilogue_lowering
from jax_blockscale.ops.epilogue_lowering import describe, whole_shape
from jax_blockscale.ops.primitive import Site
from jax_blockscale.ops.report import KernelReport
from jax_blockscale.reference import matmul as reference
from jax_blockscale.reference.dequantize import factor, factored_dtype

Operand = jax.Array | QuantizedArray


def check_named(x: Operand, w: Operand, options: MatmulOptions) -> None:
    """Raises, while tracing, if the named implementation has no kernel for these operands."""
    backend = registry.BACKENDS.get(options.implementation or "")
    if backend is not None and (reason := _refusal(backend, x, w, options)):
        raise ValueError(f"implementation={backend.name!r} cannot run this matmul: {reason}")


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
    # A kernel adds a bias that goes with the weight's columns. Any other is one more step of the program.
    is_plain_by_packed = isinstance(w, QuantizedArray) and not isinstance(x, QuantizedArray)
    if bias is not None and not (backend and is_plain_by_packed and _is_per_channel(bias, w)):
        program, operands, bias = program.preceded_by("add", bias, "bias"), (*operands, bias), None
    if backend is None:
        return epilogue_lowering.apply(None, reference.matmul(x, w), operands, program)

    described = {"x": describe(x), "w": describe(w)}
    if is_swapped := not isinstance(w, QuantizedArray):
        x, w = w.mT, x.mT
    assert isinstance(w, QuantizedArray)
    if isinstance(x, QuantizedArray):
        x, scale = factor(x)
        program, operands = program.preceded_by("mul", scale, "scale of x"), (*operands, scale)

    call = _Call(x, w, bias, options)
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
    config = {**described, "prepared": w._is_prepared, **kernel.config}
    site.report(KernelReport("matmul", backend.name, fused, config, (*outside, *program.outside)))

    results = call.run(kernel, in_kernel[1])
    if not obstacle:
        return results
    return epilogue_lowering.apply(backend, results[0].mT if is_swapped else results[0], operands, program)


@dataclasses.dataclass(frozen=True)
class _Call:
    """Batch axes that share a weight become more rows of `x`, so the weight is neither copied nor moved."""

    x: jax.Array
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
        return MatmulProblem(self.w.format, self.w.shape[-2], self.x_is_batched, bias_dtype, epilogue, self.options)

    def run(self, kernel: MatmulKernel, operands: Sequence[jax.Array]) -> Any:
        *w_batch, k, n = self.w.shape
        batch, axes = math.prod(w_batch), self.batch_axes
        x = jnp.broadcast_to(self.x, (*self.shape[:-1], k)) if self.x_is_batched else self.x
        x = jnp.moveaxis(x, axes, range(len(axes))).reshape(batch if self.x_is_batched else 1, -1, k)
        weight = jax.tree.map(lambda leaf: leaf.reshape(batch, *leaf.shape[len(w_batch) :]), self.w)
        bias = None if self.bias is None else jnp.broadcast_to(self.bias, (*w_batch, 1, n)).reshape(batch, n)
        return kernel(x, weight._to_tiled(), bias, operands)


def _choose(x: Operand, w: Operand, program: Program, options: MatmulOptions, site: Site) -> Backend | None:
    """The back end whose kernel runs this product, or None for the reference."""
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if backend is not None and (reason := _refusal(backend, x, w, options)):
        backend = None
    if isinstance(x, QuantizedArray) or isinstance(w, QuantizedArray):
        site.warn_of_fallback(reason)
    if 0 in (*x.shape, *w.shape):
        backend, reason = None, "an operand is empty"
    if backend is None:
        config = {"x": describe(x), "w": describe(w)} | ({"reason": reason} if reason else {})
        site.report(KernelReport("matmul", registry.REFERENCE, (), config, program.outside))
    return backend


def _refusal(backend: Backend, x: Operand, w: Operand, options: MatmulOptions) -> str | None:
    activations, weight = (x, w) if isinstance(w, QuantizedArray) else (w, x)
    if not isinstance(weight, QuantizedArray):
        return "neither operand is quantized"
    dtype = factored_dtype(activations.format) if isinstance(activations, QuantizedArray) else activations.dtype
    return backend.refusal(dtype, weight.format, options)


def _is_per_channel(bias: jax.Array, w: Operand) -> bool:
    """Whether `bias` varies only where the weight does."""
    return all(n in (1, m) for n, m in zip(bias.shape, (*w.shape[:-2], 1, w.shape[-1]), strict=True))
