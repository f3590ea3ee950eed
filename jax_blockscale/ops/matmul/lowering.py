"""Lowers one shard of any matmul to the form that kernels run: `[B or 1, M, K]` by `[matrices, K, N]`.

`lower_matmul` chooses a back end, decides in `_plan` what must happen to the operands, and then carries that out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale import checks
from jax_blockscale.array import storage, trees
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, MatmulKernel, MatmulKind, MatmulOptions, Unsupported
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.epilogue.lowering import run_epilogue, whole_shape
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.quantize.lowering import choose_converter, run_dequantize, run_quantize, run_repack
from jax_blockscale.precision import rounded
from jax_blockscale.reference.dequantize import factor


def check_named_implementation(operands: MatmulOperands) -> None:
    """Raises, while tracing, if the implementation that the user named has no kernel for these operands."""
    if (backend := registry.BACKENDS.get(operands.options.implementation or "")) is not None:
        _check_split_k(backend, operands.options)
        reason = _unsupported_reason(backend, operands)
        if reason and not any(map(trees.may_stand_in, (operands.x, operands.w))):
            raise ValueError(f"implementation={backend.name!r} cannot run this {operands.op}: {reason}")


def has_kernel(backend: Any, operands: MatmulOperands) -> bool:
    return _unsupported_reason(backend, operands) is None and 0 not in (*operands.x.shape, *operands.w.shape)


def takes_prologue(backend: Any, operands: MatmulOperands, epilogue_operands: Sequence[Any], program: Program) -> bool:
    """Returns whether `lower_matmul` may be given a prologue."""
    return operands.takes_x_as_it_is and backend.takes_prologue(operands.problem(program, epilogue_operands))


def _unsupported_reason(backend: Backend, operands: MatmulOperands) -> str | None:
    if operands.suits_plain_kernel(backend.max_plain_rows):
        return None
    if operands.is_plain and not backend.has_plain_kernel:
        return f"w is not quantized, and {backend.name} has no kernel for plain experts"
    return operands.unsupported_reason


def lower_matmul(
    operands: MatmulOperands,
    epilogue_operands: Sequence[jax.Array],
    program: Program,
    site: Site,
    prologue: Prologue | None = None,
) -> Any:
    """Computes one shard's matmul on a back end's kernel or on the reference, and returns the program's results.

    A `prologue` gives the values of x, and what it stores follows those results.
    """
    backend = _choose_backend(operands, program, site)
    if backend is not None or operands.kind is MatmulKind.M_GROUPED:
        checks.countable(math.prod(operands.shape[:-1]), f"rows in all of a {operands.op}'s batch")
    if operands.options.weight_format and not quantizes_weight(backend, operands.x_format, operands.options):
        operands = _with_quantized_w(backend, operands)
    plan, epilogue = _plan(backend, operands), _Epilogue(program, epilogue_operands)

    if operands.is_dgrad and not _reads_in_place(backend, operands.w):
        # Without the barrier XLA may expand or repack every layer's weight long before its cotangent arrives. With it,
        # a `scan` copies the weight out of its stack.
        x, w = lax.optimization_barrier((operands.x, operands.w))
        operands = replace(operands, x=x, w=w)
    operands = _rounded(operands)
    if plan.quantizes_x_first:
        operands = _with_quantized_x(backend, operands)
    if plan.moves_bias_to_epilogue:
        epilogue = epilogue.preceded_by("add", operands.bias_by_element(), "bias")
        operands = replace(operands, bias=None)

    if backend is None:
        return _run_reference(operands, epilogue, site)
    return _run_kernel(backend, plan, operands, epilogue, site, prologue)


def quantizes_weight(backend: Backend | None, x_format: Format | None, options: MatmulOptions) -> bool:
    """Returns whether a back end's matmul applies the `weight_format` itself."""
    if backend is None or x_format is None or options.weight_format is None or options.is_highest:
        return False
    return backend.quantizes_weight(x_format, options.weight_format)


class _Plan(NamedTuple):
    """A `_Plan` holds the decisions that bring a matmul's operands to the form that its back end takes."""

    keeps_x_quantized: bool  # the kernel multiplies x's codes as they are, and applies any `input_format` itself
    quantizes_x_first: bool  # a separate pass applies `input_format`, since no kernel will
    expands_x: bool  # the kernel gets x's decoded values, and the epilogue applies the scale of each row
    swaps_operands: bool  # only x is quantized, so the kernel takes it as the weight and computes `w.mT @ x.mT`
    moves_bias_to_epilogue: bool  # the kernel cannot add this bias itself


def _plan(backend: Backend | None, operands: MatmulOperands) -> _Plan:
    x_format, w_format, options = operands.x_format, operands.w_format, operands.options
    keeps_x_quantized = expands_x = swaps_operands = False
    if backend is not None:
        swaps_operands = w_format is None and x_format is not None
        if x_format is not None and w_format is not None:
            keeps_x_quantized = not options.is_highest and backend.takes_quantized(x_format, w_format)
            expands_x = not keeps_x_quantized
    # A kernel adds one bias for each column of each weight, and only if no scale of x is left to apply before it.
    kernel_may_add_bias = backend is not None and not swaps_operands and not expands_x
    return _Plan(
        keeps_x_quantized=keeps_x_quantized,
        quantizes_x_first=options.input_format is not None and not keeps_x_quantized,
        expands_x=expands_x,
        swaps_operands=swaps_operands,
        moves_bias_to_epilogue=operands.bias is not None and not (kernel_may_add_bias and operands.bias_is_per_column),
    )


class _Epilogue(NamedTuple):
    program: Program
    operands: Sequence[jax.Array]

    def preceded_by(self, op: str, operand: jax.Array, name: str) -> "_Epilogue":
        return _Epilogue(self.program.preceded_by(op, operand, name), (*self.operands, operand))


def _choose_backend(operands: MatmulOperands, program: Program, site: Site) -> Backend | None:
    """Returns the back end whose kernel runs this matmul, or None for the reference."""
    x, w, options = operands.x, operands.w, operands.options
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    if operands.unsupported_reason is None:
        site.warn_of_fallback(reason)
    if backend is not None and (reason := _unsupported_reason(backend, operands)):
        backend = None
    if backend is not None and _is_faster_in_xla(operands, program, site):
        backend, reason = None, "XLA is faster for one row by a transposed plain weight, with nothing to fuse"
    if backend is not None:
        _check_split_k(backend, options)
    if 0 in (*x.shape, *w.shape, *operands.shape):
        backend, reason = None, "an operand is empty"
    weight_format = operands.w_format or operands.x_format
    if backend is not None and weight_format and SPECS[weight_format].is_integer and not backend.has_integer_kernel:
        backend, reason = None, "this GPU has no kernel for the integer formats"
    if backend is not None and operands.is_dgrad:
        reason = backend.dgrad_unsupported_reason(operands.problem(Program.cast(FLOAT32), ()))
        backend = None if reason else backend
    if backend is None:
        config = {"x": describe(x), "w": describe(w)} | ({"reason": reason} if reason else {})
        site.report(KernelReport(operands.op, registry.REFERENCE, (), config, program.outside))
        return None
    for operand, format in (w, options.weight_format), (x, options.input_format):
        if format is not None:
            site.report(KernelReport("quantize", backend.name, (), {"x": describe(operand), "format": format}))
    return backend


def _is_faster_in_xla(operands: MatmulOperands, program: Program, site: Site) -> bool:
    options = operands.options
    is_alone = program.only_casts and operands.bias is None and not site.is_joined
    is_one_row = math.prod(operands.shape[:-1]) == 1
    has_transposed_plain_w = operands.is_dense_and_plain and options.w_is_transposed
    return has_transposed_plain_w and is_one_row and is_alone and options.implementation is None


def _reads_in_place(backend: Backend | None, w: Any) -> bool:
    """Returns whether a kernel multiplies plain activations by the quantized `w` as it is stored."""
    is_whole = storage.padded_shards(w) == (1, 1)
    return backend is not None and is_whole and storage.layout(w) == backend.layout(None, w.format)


def _check_split_k(backend: Backend, options: MatmulOptions) -> None:
    if backend.max_split_k is not None and (options.split_k or 1) > backend.max_split_k:
        raise ValueError(
            f"split_k={options.split_k} is more than the {backend.max_split_k} that the {backend.name} kernel takes"
        )


def _rounded(operands: MatmulOperands) -> MatmulOperands:
    """Rounds the plain operands as the precision asks. One that is yet to be quantized stays as it is."""
    precision = operands.options.precision
    x = operands.x if operands.x_format else rounded(operands.x, precision)
    return replace(operands, x=x, w=operands.w if operands.w_format else rounded(operands.w, precision))


def _with_quantized_x(backend: Backend | None, operands: MatmulOperands) -> MatmulOperands:
    x, format = operands.x, operands.options.input_format
    assert format is not None
    assert not isinstance(x, QuantizedArray)
    quantized = run_quantize(backend, x, format, tensor_scale="row")
    return replace(operands, x=quantized, options=replace(operands.options, input_format=None))


def _with_quantized_w(backend: Backend | None, operands: MatmulOperands) -> MatmulOperands:
    w, format = operands.w, operands.options.weight_format
    assert format is not None
    assert not isinstance(w, QuantizedArray)
    if operands.options.w_is_transposed:  # XLA cancels the two transposes
        quantized = run_quantize(backend, w.mT, format).mT
    else:
        quantized = run_quantize(backend, w, format, axis=-2)
    return replace(operands, w=quantized, options=replace(operands.options, weight_format=None))


def _run_reference(operands: MatmulOperands, epilogue: _Epilogue, site: Site) -> Any:
    program, epilogue_operands = operands.outside_kernel(*epilogue)
    # On CPUs and GPUs, `lax.ragged_dot` multiplies every row by every expert.
    avoids_ragged_dot = (
        site.platform in registry.NATIVE_PLATFORMS and operands.options.implementation != registry.REFERENCE
    )
    if operands.is_dgrad:
        y = _expanded_dgrad(operands, site)
    else:
        y = operands.reference_by_expert() if operands.is_plain and avoids_ragged_dot else operands.reference()
    return run_epilogue(None, y, epilogue_operands, program)


def _expanded_dgrad(operands: MatmulOperands, site: Site) -> jax.Array:
    """Returns a dgrad that no kernel takes, in float32. XLA multiplies by the weight once it has been dequantized."""
    assert isinstance(operands.w, QuantizedArray)
    x, options = operands.x, operands.options
    dtype = x.dtype if x.dtype == jnp.bfloat16 and not options.is_highest else FLOAT32
    backend = choose_converter("dequantize", operands.w, operands.w.format, options.implementation, site)
    return operands.reference_dgrad(lambda w: run_dequantize(backend, w, dtype))


def _run_kernel(
    backend: Backend, plan: _Plan, operands: MatmulOperands, epilogue: _Epilogue, site: Site, prologue: Prologue | None
) -> Any:
    config: dict[str, Any] = {"x": describe(operands.x), "w": describe(operands.w), "prepared": False}
    config |= {"dgrad": True} if operands.is_dgrad else {}

    # Bring quantized operands into the layouts that the kernel reads.
    x, w = (operands.w.mT, operands.x.mT) if plan.swaps_operands else (operands.x, operands.w)
    if isinstance(x, QuantizedArray):
        x = run_repack(backend, x, None)
        if plan.expands_x:
            values, scale = factor(x)
            x = rounded(values, operands.options.precision)
            epilogue = epilogue.preceded_by("mul", lax.broadcast_to_rank(scale, len(operands.shape)), "scale of x")
    if isinstance(w, QuantizedArray):
        layout = backend.layout(operands.x_format if plan.keeps_x_quantized else None, w.format)
        config["prepared"] = storage.layout(w) == layout and storage.padded_shards(w) == (1, 1)
        w = run_repack(backend, w, layout)
    operands = replace(operands, x=x, w=w)

    # Plan the kernel. If it cannot run the epilogue, it writes float32.
    kernel = _fused_kernel(backend, plan, operands, epilogue)
    unfused_reason = kernel.reason if isinstance(kernel, Unsupported) else None
    in_kernel = _Epilogue(Program.cast(FLOAT32), ()) if unfused_reason else epilogue
    if unfused_reason:
        kernel = backend.plan_matmul(operands.problem(*in_kernel))
    if isinstance(kernel, Unsupported):
        raise ValueError(kernel.reason)

    # Tell `explain` what runs where.
    fused, names = ("bias",) * (operands.bias is not None) + in_kernel.program.names, epilogue.program.names
    unfused = [f"{', '.join(names)}: {unfused_reason}"] if unfused_reason and names else []
    outside = (*unfused, *epilogue.program.outside)
    site.report(KernelReport(operands.op, backend.name, fused, {**config, **kernel.config}, outside))

    # Run the kernel, and then the epilogue if it is a pass of its own.
    results = operands.run(kernel, in_kernel.operands, prologue)
    if not unfused_reason:
        return results
    program, epilogue_operands = epilogue if epilogue.program.only_casts else operands.outside_kernel(*epilogue)
    y, *stored = results
    return [*run_epilogue(backend, y.mT if plan.swaps_operands else y, epilogue_operands, program), *stored]


def _fused_kernel(
    backend: Backend, plan: _Plan, operands: MatmulOperands, epilogue: _Epilogue
) -> MatmulKernel | Unsupported:
    """Plans a kernel that runs the epilogue too, or returns why there is none."""
    if plan.swaps_operands:
        return Unsupported("the kernel computes the transposed matmul")
    if whole_shape(operands.shape, epilogue.operands) != operands.shape:
        return Unsupported("one matmul serves several mapped operands")
    return backend.plan_matmul(operands.problem(*epilogue))
