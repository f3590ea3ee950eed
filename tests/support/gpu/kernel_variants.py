"""Products on one very kernel of a GPU back end, and what compiling them shows."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.array import prepared
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm80.matmul.config import Config as Sm80Config
from jax_blockscale.backends.interface import MatmulArrays, MatmulKind, MatmulOptions
from jax_blockscale.formats import SPECS
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul import ragged_dot
from jax_blockscale.ops.matmul.api import multiply
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.problems.groups import Groups, Segments


def name(shape):
    return f"{shape.block_m}x{shape.block_n}-k{shape.warpgroups_k}"


def backend_of(config):
    return "sm80" if isinstance(config, Sm80Config) else "sm90"


def _options(config, backend):
    return MatmulOptions(None, backend or backend_of(config), config)


def forced(
    config, x, w, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, out_tensor_scale=None, backend=None
):
    output_spec = OutputSpec.checked(np.dtype(out_dtype), None, out_format, out_tensor_scale)
    return multiply(x, w, bias, epilogue, output_spec, _options(config, backend))


def forced_ragged(
    config, x, w, sizes, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, offset=0, backend=None
):
    operands = MGroupedOperands(x, w, bias, _options(config, backend), sizes, jnp.int32(offset))
    return ragged_dot.multiply(operands, epilogue, OutputSpec.checked(np.dtype(out_dtype), None, out_format, None))


def gelu_and_residual(config, x, w, bias, residual, **options):
    return forced(config, x, w, bias, lambda y: jax.nn.gelu(y) + residual, **options)


def swiglu(config, x, w, **options):
    return forced(config, x, w, None, jbs.swiglu, **options)


def build(target, function, *arguments):
    """Compiles a function's kernels. Gives the reports, and the most bytes that any spills."""

    def ffi_call(_, results, input_output_aliases):
        def call(*_, **__):
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        return call

    logs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "cubin", lambda *a: logs.append(compiler.build(*a).log) or b"")
        patch.setattr(jax.ffi, "ffi_call", ffi_call)
        reports = jbs.explain(function, *arguments, target=target)
    assert not re.findall(r".*(?:serialized|warning|C75\d\d).*", "\n".join(logs))
    return reports, max(map(int, re.findall(r"(\d+) bytes spill stores", "\n".join(logs))))


def planned_kernels(backend, problem):
    """Returns the kernels of `problem`'s launch, on abstract arrays. Nothing is compiled."""
    x_batch, counts, spec = problem.batch if problem.x_is_batched else 1, problem.group_counts, SPECS[problem.format]
    matmul, found = backend.plan_matmul(problem), []

    def zeros(format, dtype, *shape):
        x = jnp.zeros(shape, dtype)
        return x if format is None else jbs.quantize(x, format, implementation="reference")

    def plan():
        x = zeros(
            problem.x_format,
            jnp.bfloat16 if problem.x_format else problem.x_type,
            x_batch,
            problem.m,
            problem.k,
        )
        w = zeros(problem.format, jnp.bfloat16, problem.matrices, problem.n, problem.k).to_packed()
        if layout := backend.layout(problem.x_format, problem.format):
            w = prepared.prepare_leaves(w, spec, layout)
        bias = None if problem.bias_dtype is None else jnp.zeros((problem.matrices, problem.n), problem.bias_dtype)
        indices = jnp.zeros(problem.batch, jnp.int32)
        groups = {
            MatmulKind.M_GROUPED: Groups(jnp.zeros((problem.batch, counts.groups), jnp.int32), indices, indices),
            MatmulKind.K_GROUPED: Segments(jnp.zeros(problem.batch + 1, jnp.int32)),
        }.get(problem.kind)
        found.extend(matmul.kernels(MatmulArrays(x, w, bias, groups, ())))

    jax.eval_shape(plan)
    return found


def with_config(problem, config):
    return dataclasses.replace(problem, options=dataclasses.replace(problem.options, config=config))


def cut_first_operand(monkeypatch):
    """Makes each custom call drop the last row of its first operand, or the last element of a vector."""
    ffi_call = jax.ffi.ffi_call

    def cut(*arguments, **options):
        def call(x, *others, **attributes):
            shorter = jax.lax.slice_in_dim(x, 0, -1, axis=max(x.ndim - 2, 0))
            return ffi_call(*arguments, **options)(shorter, *others, **attributes)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", cut)
