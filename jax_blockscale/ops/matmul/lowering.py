"""Reduces any product to the one that kernels run: `[B or 1, M, K]` by prepared `[matrices, K, N]`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, MatmulKernel, MatmulOptions, Unsupported
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.epilogue import lowering as epilogue_lowering
from jax_blockscale.ops.epilogue.lowering import whole_shape
from jax_blockscale.ops.matmul.operands import Call
from jax_blockscale.ops.matmul.operands_m_grouped import RaggedCall
from jax_blockscale.ops.quantize import lowering as conversion_lowering
from jax_blockscale.precision import rounded
from jax_blockscale.reference.dequantize import factor


def check_named(call: Call) -> None:
    """Raises, while tracing, if the named implementation has no kernel for these operands."""
    if (backend := registry.BACKENDS.get(call.options.implementation or "")) is not None:
        _check_split_k(backend, call.options)
        if call.refusal:
            raise ValueError(f"implementation={backend.name!r} cannot run this {call.op}: {call.refusal}")


def implement(call: Call, operands: Sequence[jax.Array], program: Program, site: Site) -> Any:
    backend = _choose(call, program, site)
    if backend is not None or isinstance(call, RaggedCall):
        checks.countable(math.prod(call.shape[:-1]), f"rows in all of a {call.op}'s batch")
    takes_quantized, precision = _takes_quantized(backend, call), call.options.precision
    call = replace(call, x=call.x if call.x_format else rounded(call.x, precision), w=rounded(call.w, precision))
    if (format := call.options.input_format) is not None and not takes_quantized:
        assert not isinstance(call.x, QuantizedArray)
        x = conversion_lowering.quantize(backend, call.x, format, tensor_scale="row")
        call = replace(call, x=x, options=replace(call.options, input_format=None))
    # A kernel adds a bias that goes with the weight's columns, unless a scale of x is left to apply first.
    is_finished = isinstance(call.w, QuantizedArray) and (takes_quantized or call.x_format is None)
    if call.bias is not None and not (backend and is_finished and call.bias_goes_with_weight):
        bias, call = call.bias_by_element(), replace(call, bias=None)
        program, operands = program.preceded_by("add", bias, "bias"), (*operands, bias)
    if backend is None:
        program, operands = call.outside_kernel(program, operands)
        return epilogue_lowering.apply(None, call.reference(), operands, program)
    return _on_kernel(backend, call, operands, program, site)


def _on_kernel(backend: Backend, call: Call, operands: Sequence[jax.Array], program: Program, site: Site) -> Any:
    x, w, takes_quantized = call.x, call.w, _takes_quantized(backend, call)
    described = {"x": describe(x), "w": describe(w)}
    if is_swapped := not isinstance(w, QuantizedArray):
        x, w = w.mT, x.mT
    assert isinstance(w, QuantizedArray)
    layout = backend.layout(call.x_format if takes_quantized else None, w.format)
    if isinstance(x, QuantizedArray):
        x = conversion_lowering.lay_out(backend, x, None)
    if isinstance(x, QuantizedArray) and not takes_quantized:
        x, scale = factor(x)
        x, scale = rounded(x, call.options.precision), lax.broadcast_to_rank(scale, len(call.shape))
        program, operands = program.preceded_by("mul", scale, "scale of x"), (*operands, scale)
    call = replace(call, x=x, w=conversion_lowering.lay_out(backend, w, layout))

    kernel: MatmulKernel | Unsupported
    if is_swapped:
        kernel = Unsupported("the kernel computes the transposed product")
    elif whole_shape(call.shape, operands) != call.shape:
        kernel = Unsupported("one product serves several mapped operands")
    else:
        kernel = backend.plan_matmul(call.problem(program, operands))

    obstacle = kernel.reason if isinstance(kernel, Unsupported) else None
    in_kernel = (Program.cast(FLOAT32), ()) if obstacle else (program, operands)
    if obstacle:
        kernel = backend.plan_matmul(call.problem(*in_kernel))
    if isinstance(kernel, Unsupported):
        raise ValueError(kernel.reason)
    fused = ("bias",) * (call.bias is not None) + in_kernel[0].names
    outside = [f"{', '.join(program.names)}: {obstacle}"] if obstacle and program.names else []
    config = {**described, "prepared": w._layout == layout and w._counts == (1, 1), **kernel.config}
    site.report(KernelReport(call.op, backend.name, fused, config, (*outside, *program.outside)))

    results = call.run(kernel, in_kernel[1])
    if not obstacle:
        return results
    if not program.only_casts:
        program, operands = call.outside_kernel(program, operands)
    return epilogue_lowering.apply(backend, results[0].mT if is_swapped else results[0], operands, program)


def _choose(call: Call, program: Program, site: Site) -> Backend | None:
    """The back end whose kernel runs this product, or None for the reference."""
    x, w, options = call.x, call.w, call.options
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if call.refusal is None:
        site.warn_of_fallback(reason)
    elif backend is not None:
        backend, reason = None, call.refusal
    if backend is not None:
        _check_split_k(backend, options)
    if 0 in (*x.shape, *w.shape, *call.shape):
        backend, reason = None, "an operand is empty"
    if backend is None:
        config = {"x": describe(x), "w": describe(w)} | ({"reason": reason} if reason else {})
        site.report(KernelReport(call.op, registry.REFERENCE, (), config, program.outside))
    elif options.input_format is not None:
        site.report(KernelReport("quantize", backend.name, (), {"x": describe(x), "format": options.input_format}))
    return backend


def _takes_quantized(backend: Backend | None, call: Call) -> bool:
    if backend is None or call.x_format is None or not isinstance(call.w, QuantizedArray) or call.options.is_highest:
        return False
    return backend.takes_quantized(call.x_format, call.w.format)


def _check_split_k(backend: Backend, options: MatmulOptions) -> None:
    if backend.max_split_k is not None and (options.split_k or 1) > backend.max_split_k:
        raise ValueError(
            f"split_k={options.split_k} is more than the {backend.max_split_k} that the {backend.name} kernel takes"
        )
