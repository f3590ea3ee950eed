"""Products on one very kernel of a GPU back end, and what compiling them shows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm80.matmul.config import Config as Sm80Config
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.ops.epilogue.output_spec import Ending
from jax_blockscale.ops.matmul import ragged_dot
from jax_blockscale.ops.matmul.api import multiply
from jax_blockscale.ops.matmul.operands_m_grouped import RaggedCall

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm80", "sm120")]


def name(shape):
    return f"{shape.tokens}x{shape.channels}-k{shape.k_groups}"


def backend_of(config):
    return "sm80" if isinstance(config, Sm80Config) else "sm90"


def _options(config, backend):
    return MatmulOptions(None, backend or backend_of(config), config)


def forced(
    config, x, w, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, out_tensor_scale=None, backend=None
):
    ending = Ending.checked(np.dtype(out_dtype), None, out_format, out_tensor_scale)
    return multiply(x, w, bias, epilogue, ending, _options(config, backend))


def forced_ragged(
    config, x, w, sizes, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, offset=0, backend=None
):
    call = RaggedCall(x, w, bias, _options(config, backend), sizes, jnp.int32(offset))
    return ragged_dot.multiply(call, epilogue, Ending.checked(np.dtype(out_dtype), None, out_format, None))


def gelu_and_residual(config, x, w, bias, residual, **options):
    return forced(config, x, w, bias, lambda y: jax.nn.gelu(y) + residual, **options)


def swiglu(config, x, w, **options):
    return forced(config, x, w, None, jbs.swiglu, **options)


def build(target, function, *arguments):
    """Compiles a function's kernels and checks their buffers. Gives the reports, and the most bytes that any spills."""

    def ffi_call(_, results, input_output_aliases):
        def call(*operands, buffer_bytes, **_):
            assert [x.size * x.dtype.itemsize for x in (*operands, *results)] == buffer_bytes.tolist()
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        return call

    logs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "cubin", lambda *a: logs.append(compiler.build(*a).log) or b"")
        patch.setattr(jax.ffi, "ffi_call", ffi_call)
        reports = jbs.explain(function, *arguments, target=target)
    assert not re.findall(r".*(?:serialized|warning|C75\d\d).*", "\n".join(logs))
    return reports, max(map(int, re.findall(r"(\d+) bytes spill stores", "\n".join(logs))))
