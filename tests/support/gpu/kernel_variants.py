"""Chooses among a GPU back end's matmul kernels, forces one of them to run, and reports what compiling it shows."""

import dataclasses
import itertools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.array import prepared
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm80.matmul.config import Config as Sm80Config
from jax_blockscale.backends.interface import (
    EpilogueProblem,
    GroupCounts,
    MatmulArrays,
    MatmulKind,
    MatmulOptions,
    MatmulProblem,
)
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul import ragged_dot
from jax_blockscale.ops.matmul.api import multiply
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.ops.matmul.primitive import bind_matmul
from jax_blockscale.precision import Precision
from jax_blockscale.problems.groups import Groups, Segments

# Build tests take a sample of the kernels, unless this is set.
EVERY_KERNEL = bool(os.environ.get("JBS_TEST_EVERY_KERNEL"))


def name(shape):
    """Returns a tile shape's name: M by N, and then its warpgroups along N and along K."""
    return f"{shape.block_m}x{shape.block_n}-n{shape.warpgroups_n}k{shape.warpgroups_k}"


def warpgroup_layout(shape):
    return shape.warpgroups_n, shape.wg_n_tiles, shape.warpgroups_k


def covering(cases, features):
    """Returns few of `cases`, in order, that between them have every feature. `features(case)` is a set."""
    featured = [(case, features(case)) for case in cases]
    covered, chosen = set(), set()
    for least_new in range(max(len(own) for _, own in featured), 0, -1):
        for index, (_, own) in enumerate(featured):
            if len(own - covered) >= least_new:
                covered |= own
                chosen.add(index)
    return [featured[index][0] for index in sorted(chosen)]


def varied_shapes(shapes):
    """Returns tile shapes that have each `block_m`, and each layout of warpgroups with both a small and a large one."""
    return covering(shapes, lambda shape: {shape.block_m, (warpgroup_layout(shape), shape.block_m >= 64)})


def rotating_splits(shapes, start=0):
    """Returns `shapes` with split-K factors, of which about half are 1."""
    splits = itertools.islice(itertools.cycle([1, 2, 1, 3, 1, 8, 5]), start, None)
    return [dataclasses.replace(shape, split_k=split_k) for shape, split_k in zip(shapes, splits, strict=False)]


def problem(x_type, format, m, n, k, batch=1, split_k=None, bias_dtype=None, **fields):
    """Returns a `MatmulProblem` with a bfloat16 result. `x_type` names a dtype or a format."""
    cast = EpilogueProblem(Program.cast(np.dtype(jnp.bfloat16)), (batch, m, n), batch_axes=(0,))
    x_type = jnp.dtype(x_type) if x_type in ("bfloat16", "float32") else Format(x_type)
    return MatmulProblem(x_type, Format(format), k, False, bias_dtype, cast, MatmulOptions(split_k), **fields)


def m_grouped(problem, groups):
    return dataclasses.replace(problem, kind=MatmulKind.M_GROUPED, group_counts=GroupCounts(groups, groups, 1))


def k_grouped(problem):
    return dataclasses.replace(problem, kind=MatmulKind.K_GROUPED)


def backend_of(config):
    return "sm80" if isinstance(config, Sm80Config) else "sm90"


def _options(config, backend):
    return MatmulOptions(None, backend or backend_of(config), config)


def forced(
    config, x, w, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, out_tensor_scale=None, backend=None
):
    """Runs `matmul` on the kernel of `config`, in place of the one that the back end would choose."""
    output_spec = OutputSpec.checked(np.dtype(out_dtype), None, out_format, out_tensor_scale)
    return multiply(x, w, bias, epilogue, output_spec, _options(config, backend))


def forced_ragged(
    config, x, w, sizes, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, offset=0, backend=None
):
    """Runs `ragged_dot` on the kernel of `config`."""
    operands = MGroupedOperands(x, w, bias, _options(config, backend), sizes, jnp.int32(offset))
    return ragged_dot.multiply(operands, epilogue, OutputSpec.checked(np.dtype(out_dtype), None, out_format, None))


def forced_dgrad(config, cotangent, w, out_dtype=jnp.bfloat16, backend=None, precision=Precision.DEFAULT):
    """Runs a dense dgrad on the kernel of `config`. `matmul` would refuse a weight that is blocked along N."""
    options = MatmulOptions(None, backend or backend_of(config), config, precision=precision)
    return bind_matmul(MatmulOperands(cotangent, w, None, options), (), Program.cast(np.dtype(out_dtype)))[0]


def gelu_and_residual(config, x, w, bias, residual, **options):
    return forced(config, x, w, bias, lambda y: jax.nn.gelu(y) + residual, **options)


def swiglu(config, x, w, **options):
    return forced(config, x, w, None, jbs.swiglu, **options)


def build(target, function, *arguments):
    """Compiles a function's kernels. Returns its reports, and the most bytes that any kernel spills."""

    def ffi_call(_, results, input_output_aliases):
        def call(*_, **__):
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        return call

    logs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "cubin", lambda *a: logs.append(compiler.build(*a).log) or b"")
        patch.setattr(jax.ffi, "ffi_call", ffi_call)
        reports = jbs.explain(function, *arguments, target=target)
    assert not (complaints := re.findall(r".*(?:serialized|warning|C75\d\d).*", "\n".join(logs))), complaints
    return reports, max(map(int, re.findall(r"(\d+) bytes spill stores", "\n".join(logs))))


def planned_kernels(backend, problem):
    """Returns the kernels of `problem`'s launch, on abstract arrays. Nothing is compiled."""
    x_batch, counts, spec = problem.batch if problem.x_is_batched else 1, problem.group_counts, SPECS[problem.format]
    matmul, found = backend.plan_matmul(problem), []

    def zeros(format, dtype, *shape):
        x = jnp.zeros(shape, dtype)
        return x if format is None else jbs.quantize(x, format, implementation="reference")

    def plan():
        x_dtype = jnp.bfloat16 if problem.x_format else problem.x_type
        x = zeros(problem.x_format, x_dtype, x_batch, problem.m, problem.k)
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
