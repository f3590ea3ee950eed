"""Reduces any product to the one that kernels run: `[B or 1, M, K]` by prepared `[matrices, K, N]`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, MatmulKernel, MatmulOptions, Unsupported
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.epilogue.lowering import run_epilogue, whole_shape
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.ops.quantize.lowering import run_quantize, run_repack
from jax_blockscale.precision import rounded
from jax_blockscale.reference.dequantize import factor


def check_named(operands: MatmulOperands) -> None:
    """Raises, while tracing, if the named implementation has no kernel for these operands."""
    if (backend := registry.BACKENDS.get(operands.options.implementation or "")) is not None:
        _check_split_k(backend, operands.options)
        if operands.unsupported_reason:
            raise ValueError(
                f"implementation={backend.name!r} cannot run this {operands.op}: {operands.unsupported_reason}"
            )


def lower_matmul(operands: MatmulOperands, epilogue_operands: Sequence[jax.Array], program: Program, site: Site) -> Any:
    backend = _choose(operands, program, site)
    if backend is not None or isinstance(operands, MGroupedOperands):
        checks.countable(math.prod(operands.shape[:-1]), f"rows in all of a {operands.op}'s batch")
    takes_quantized, precision = _takes_quantized(backend, operands), operands.options.precision
    operands = replace(
        operands,
        x=operands.x if operands.x_format else rounded(operands.x, precision),
        w=rounded(operands.w, precision),
    )
    if (format := operands.options.input_format) is not None and not takes_quantized:
        assert not isinstance(operands.x, QuantizedArray)
        x = run_quantize(backend, operands.x, format, tensor_scale="row")
        operands = replace(operands, x=x, options=replace(operands.options, input_format=None))
    # A kernel adds a bias that goes with the weight's columns, unless a scale of x is left to apply first.
    is_finished = isinstance(operands.w, QuantizedArray) and (takes_quantized or operands.x_format is None)
    if operands.bias is not None and not (backend and is_finished and operands.bias_goes_with_weight):
        bias, operands = operands.bias_by_element(), replace(operands, bias=None)
        program, epilogue_operands = program.preceded_by("add", bias, "bias"), (*epilogue_operands, bias)
    if backend is None:
        program, epilogue_operands = operands.outside_kernel(program, epilogue_operands)
        return run_epilogue(None, operands.reference(), epilogue_operands, program)
    return _on_kernel(backend, operands, epilogue_operands, program, site)


def _on_kernel(
    backend: Backend, operands: MatmulOperands, epilogue_operands: Sequence[jax.Array], program: Program, site: Site
) -> Any:
    x, w, takes_quantized = operands.x, operands.w, _takes_quantized(backend, operands)
    described = {"x": describe(x), "w": describe(w)}
    if is_swapped := not isinstance(w, QuantizedArray):
        x, w = w.mT, x.mT
    assert isinstance(w, QuantizedArray)
    layout = backend.layout(operands.x_format if takes_quantized else None, w.format)
    if isinstance(x, QuantizedArray):
        x = run_repack(backend, x, None)
    if isinstance(x, QuantizedArray) and not takes_quantized:
        x, scale = factor(x)
        x, scale = rounded(x, operands.options.precision), lax.broadcast_to_rank(scale, len(operands.shape))
        program, epilogue_operands = program.preceded_by("mul", scale, "scale of x"), (*epilogue_operands, scale)
    operands = replace(operands, x=x, w=run_repack(backend, w, layout))

    kernel: MatmulKernel | Unsupported
    if is_swapped:
        kernel = Unsupported("the kernel computes the transposed product")
    elif whole_shape(operands.shape, epilogue_operands) != operands.shape:
        kernel = Unsupported("one product serves several mapped operands")
    else:
        kernel = backend.plan_matmul(operands.problem(program, epilogue_operands))

    obstacle = kernel.reason if isinstance(kernel, Unsupported) else None
    in_kernel = (Program.cast(FLOAT32), ()) if obstacle else (program, epilogue_operands)
    if obstacle:
        kernel = backend.plan_matmul(operands.problem(*in_kernel))
    if isinstance(kernel, Unsupported):
        raise ValueError(kernel.reason)
    fused = ("bias",) * (operands.bias is not None) + in_kernel[0].names
    outside = [f"{', '.join(program.names)}: {obstacle}"] if obstacle and program.names else []
    config = {
        **described,
        "prepared": storage.layout(w) == layout and storage.padded_shards(w) == (1, 1),
        **kernel.config,
    }
    site.report(KernelReport(operands.op, backend.name, fused, config, (*outside, *program.outside)))

    results = operands.run(kernel, in_kernel[1])
    if not obstacle:
        return results
    if not program.only_casts:
        program, epilogue_operands = operands.outside_kernel(program, epilogue_operands)
    return run_epilogue(backend, results[0].mT if is_swapped else results[0], epilogue_operands, program)


def _choose(operands: MatmulOperands, program: Program, site: Site) -> Backend | None:
    """The back end whose kernel runs this product, or None for the reference."""
    x, w, options = operands.x, operands.w, operands.options
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if operands.unsupported_reason is None:
        site.warn_of_fallback(reason)
    elif backend is not None:
        backend, reason = None, operands.unsupported_reason
    if backend is not None:
        _check_split_k(backend, options)
    if 0 in (*x.shape, *w.shape, *operands.shape):
        backend, reason = None, "an operand is empty"
    if backend is None:
        config = {"x": describe(x), "w": describe(w)} | ({"reason": reason} if reason else {})
        site.report(KernelReport(operands.op, registry.REFERENCE, (), config, program.outside))
    elif options.input_format is not None:
        site.report(KernelReport("quantize", backend.name, (), {"x": describe(x), "format": options.input_format}))
    return backend


def _takes_quantized(backend: Backend | None, operands: MatmulOperands) -> bool:
    if (
        backend is None
        or operands.x_format is None
        or not isinstance(operands.w, QuantizedArray)
        or operands.options.is_highest
    ):
        return False
    return backend.takes_quantized(operands.x_format, operands.w.format)


def _check_split_k(backend: Backend, options: MatmulOptions) -> None:
    if backend.max_split_k is not None and (options.split_k or 1) > backend.max_split_k:
        raise ValueError(
            f"split_k={options.split_k} is more than the {backend.max_split_k} that the {backend.name} kernel takes"
        )
