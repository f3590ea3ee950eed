"""Checks each gfx950 kernel against float64 on the simulator, and that the simulator notices faults."""

import ctypes
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import registry
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.rocm import compiler
from jax_blockscale.backends.rocm.matmul import config
from jax_blockscale.backends.rocm.matmul.operands import SCALED_FORMATS, OperandFormats
from jax_blockscale.formats import Format
from simulators.gfx950 import gfx950_simulator
from support.generators.epilogue_cases import assert_close, gelu
from support.gpu import header_edits, kernel_variants
from support.gpu.kernel_variants import forced
from support.operands import normal, random_operands
from support.oracles import attention_oracle, oracle
from support.oracles.attention_oracle import Attention

pytestmark = pytest.mark.gfx950

# These reach past one tile each way in the largest shape, and wrap the longest pipeline. FP6 rows need padding.
M, N, K = 131, 259, 600
SCALED, SHAPES = list(map(str, SCALED_FORMATS)), range(len(config.SHAPES))


@functools.cache
def case(x_format, format, m=M):
    """Returns x, w and their oracle."""
    x, w = random_operands(np.random.default_rng(0), x_format, format, (m, K), (K, N))
    return x, w, oracle.Product(x, w)


def shape_of(x_format, format, index, **changes):
    return dataclasses.replace(
        config.shapes(OperandFormats(Format(format), x_format and Format(x_format)))[index], **changes
    )


def check_matmul(x_format, format, shape):
    x, w, expected = case(x_format, format, shape.block_m + 3)
    expected.assert_is(forced(shape, x, w, out_dtype=jnp.float32, backend="gfx950"))


# CI has each format on each side, and each of the tile shapes, which go by their indices.
SCALED_IN_CI = [
    ("mxfp4", "mxfp6_e3m2", 0),
    ("mxfp6_e2m3", "mxfp8_e4m3", 1),
    ("mxfp6_e3m2", "mxfp8_e5m2", 2),
    ("mxfp8_e4m3", "mxfp4", 3),
    ("mxfp8_e5m2", "mxfp6_e2m3", 0),
]
DECODING_IN_CI = [("mxfp6_e3m2", 0), ("fp8_128x128", 0), ("mxint8", 1)]


def combinations(*options, in_ci):
    """Returns every combination of `options` as a case. Those not `in_ci` are thorough."""
    cases = list(itertools.product(*options))
    assert set(in_ci) <= set(cases)
    return [pytest.param(*case, marks=() if case in in_ci else pytest.mark.thorough) for case in cases]


@pytest.mark.parametrize(("x_format", "format", "index"), combinations(SCALED, SCALED, SHAPES, in_ci=SCALED_IN_CI))
def test_scaled_matmuls(x_format, format, index):
    check_matmul(x_format, format, shape_of(x_format, format, index))


@pytest.mark.parametrize(("format", "index"), combinations(oracle.FORMATS, (0, 1), in_ci=DECODING_IN_CI))
def test_decoding_matmuls(format, index):
    check_matmul(None, format, shape_of(None, format, index))


@pytest.mark.parametrize(
    "shape",
    [
        config.Config(32, 64, 32, 32, mma=32, stages=6, split_k=2),
        pytest.param(config.Config(48, 32, 48, 32, mma=16, stages=2), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_other_tiles(shape):
    check_matmul("mxfp8_e4m3", "mxfp6_e3m2", shape)


@pytest.mark.parametrize(("index", "split_k"), combinations(SHAPES, (1, 3, 7), in_ci=[(3, 3)]))
def test_epilogues_whether_or_not_k_is_split(rng, index, split_k):
    x, w, expected = case("mxfp4", "mxfp4")
    bias, residual = normal(rng, N), normal(rng, M, N)
    shape = shape_of("mxfp4", "mxfp4", index, split_k=split_k)
    run = functools.partial(forced, shape, x, w, bias, lambda y: jax.nn.gelu(y) + residual, backend="gfx950")
    result = run(out_dtype=jnp.float32)
    # Sums of these few bits are exact.
    assert_close(result, gelu(expected.exact + oracle.values(bias)) + oracle.values(residual))
    oracle.assert_same_bytes(run(out_dtype=jnp.float32, out_format="mxfp6"), jbs.quantize(result, "mxfp6"))


def check_attention(queries, compute):
    operands = attention_oracle.qkv(np.random.default_rng(0), 1, queries, 150, 2, 1, 64)
    attend = functools.partial(jbs.dot_product_attention, compute=compute, implementation="gfx950")
    precision = attention_oracle.EIGHT_BITS if compute else attention_oracle.BFLOAT16
    Attention.of(*operands).check(attend(*operands), precision)
    return jbs.explain(attend, *operands)[0].config


@pytest.mark.parametrize("compute", [None, "fp8"])
@pytest.mark.parametrize(("queries", "rows", "place"), [(5, 16, "lds"), (13, 32, "lds"), (37, 64, "registers")])
def test_probabilities_in_registers_and_in_lds(queries, rows, place, compute):
    assert check_attention(queries, compute).items() >= {"rows": rows, "probabilities": place}.items()


CHECKS = {
    "scaled": lambda: check_matmul("mxfp6_e2m3", "mxfp8_e5m2", shape_of("mxfp6_e2m3", "mxfp8_e5m2", 1)),
    "decoding": lambda: check_matmul(None, "mxfp6_e3m2", shape_of(None, "mxfp6_e3m2", 0)),
    "attention": lambda: check_attention(5, None),
}


@pytest.mark.parametrize("kernel", ["scaled", "decoding"])
def test_the_kernels_that_are_broken_below_are_right(kernel):
    CHECKS[kernel]()


@pytest.mark.parametrize("fault", header_edits.GFX950_FAULTS)
def test_the_simulator_notices(monkeypatch, fault):
    edit, kernel = header_edits.GFX950_FAULTS[fault]
    headers = header_edits.edited(compiler.headers(), [edit])
    monkeypatch.setattr(compiler, "headers", lambda: headers)
    with gfx950_simulator.lowering_anew(), pytest.raises(AssertionError, match=r"\d+ of \d+ (are )?wrong"):
        CHECKS[kernel]()


def launch(body, blocks=1):
    parameters = Parameters()
    parameters.operand(numbers := jnp.ones(64, jnp.int32))
    parameters.result(numbers)
    parameters.integer(7)
    kernel = Kernel("jbs_test", ["common/util/numerics.cuh"], body, blocks, 64, parameters)
    return np.asarray(registry.BACKENDS["gfx950"].launch(kernel)[0])


class TestLauncher:
    SUM = "result0[threadIdx.x] = operand0[threadIdx.x] + scalars.member0;"

    def test_a_kernel_is_loaded_once_for_each_device(self, monkeypatch):
        device = ctypes.c_ssize_t.in_dll(gfx950_simulator.runtime(), "stream_device")
        loads = ctypes.c_int.in_dll(gfx950_simulator.runtime(), "modules_loaded")
        before, counts = loads.value, []
        for number in (5, 5, 6, 5):
            monkeypatch.setattr(device, "value", number)
            assert (launch(self.SUM) == 8).all()
            counts.append(loads.value - before)
        assert counts == [1, 1, 2, 2]

    def test_a_buffer_of_another_size_is_refused(self, monkeypatch):
        kernel_variants.cut_first_operand(monkeypatch)
        with pytest.raises(Exception, match="buffer 0 has 252 bytes, but the kernel was planned for 256"):
            launch(self.SUM)

    def test_too_many_threads_are_refused(self):
        with pytest.raises(ValueError, match="takes up to 4294967295 threads"):
            launch(self.SUM, blocks=2**26)

    def test_a_failure_to_load_is_reported(self, monkeypatch, tmp_path):
        monkeypatch.setattr(compiler, "code_object", lambda _: bytes(tmp_path / "missing"))
        with pytest.raises(Exception, match=r"could not load jbs_test on this GPU: .*missing"):
            launch(self.SUM)

    def test_a_failure_to_launch_is_reported(self):
        with pytest.raises(Exception, match="could not launch jbs_test: the whole wave must reach"):
            launch("if (threadIdx.x < 32) __builtin_amdgcn_s_barrier();")

    def test_the_simulator_notices_a_stray_write(self):
        with pytest.raises(Exception, match="wrote outside its buffers"):
            launch("result0[-1] = 0;")
