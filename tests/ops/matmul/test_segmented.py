"""Tests the K-grouped (segmented) matmul, which computes the wgrad of `ragged_dot`."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.gpu.kernel_variants import name
from support.gpu.sm90_variants import Pair
from support.marks import GPU_BACKENDS, on
from support.operands import host_normal, random_operands
from support.oracles import oracle
from support.segmented import SegmentedProduct, segmented

pytestmark = pytest.mark.every_isa

FORMATS = ["mxfp8_e4m3", "fp8_1x128", "nvfp4", "mxfp4"]
# These bounds give empty segments at both ends and between, one longer than a CPU's panel, and some of K in none.
K, BOUNDS = 1792, (128, 128, 256, 1408, 1408, 1664, 1664)


def same_format_operands(rng, format, m=37, n=70, k=K):
    return random_operands(rng, format, format, (m, k), (k, n))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", marked(FORMATS, gfx950_sample=["mxfp8_e4m3"]))
def test_each_segment_is_a_matmul(rng, implementation, format):
    x, w = same_format_operands(rng, format)
    SegmentedProduct(x, w, BOUNDS, implementation).assert_is(segmented(x, w, BOUNDS, implementation))


@pytest.mark.parametrize(
    ("kernel_backend", "format"),
    [on("cpu", "fp8_1x128"), *(on(backend, format) for backend in ("sm90", "sm80") for format in FORMATS)],
    indirect=["kernel_backend"],
)
def test_plain_activations_are_quantized(rng, kernel_backend, format):
    x, w = host_normal(rng, 37, K, dtype=jnp.bfloat16), same_format_operands(rng, format)[1]
    rounded = jbs.quantize(x, format, **({"tensor_scale": "row"} if format == "nvfp4" else {}))
    result = segmented(x, w, BOUNDS, kernel_backend, jnp.bfloat16, format)
    SegmentedProduct(rounded, w, BOUNDS, kernel_backend).assert_is(result)


def test_bad_bounds_are_clamped(rng, implementation):
    x, w = same_format_operands(rng, "mxfp8_e4m3")
    bounds, clamped = (-(2**31), -128, 300, 128, 1700, 2**31 - 1, 0), (0, 0, 256, 128, 1664, K, 0)
    SegmentedProduct(x, w, clamped, implementation).assert_is(segmented(x, w, bounds, implementation))


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
def test_an_empty_segment_is_zero_beside_nans(rng, implementation, format):
    def with_nan(q):
        data, scales, tensor_scale = (None if leaf is None else np.array(leaf) for leaf in q.to_packed())
        scales[1] = 0xFF
        if tensor_scale is not None:
            tensor_scale[2] = np.nan
        return jbs.from_packed(data, scales, format, tensor_scale=tensor_scale)

    x, w = same_format_operands(rng, format)
    x, w = with_nan(x), with_nan(w).mT
    SegmentedProduct(x, w, BOUNDS, implementation).assert_is(segmented(x, w, BOUNDS, implementation))


def sm90_configs():
    for format in FORMATS:
        pair = Pair(format if (format, format) in oracle.FP8_PAIRS else "bfloat16", format)
        for shape in pair.shapes:
            for config in pair.schedules(shape):
                if config.tma_store and not config.stores_chunks and config.block_m in (8, 64, 128, 192, 256):
                    yield pytest.param(format, config, id=f"{format}-{name(shape)}-{config.cluster_blocks}")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("format", "config"), list(sm90_configs()))
def test_each_sm90_tile_shape(rng, format, config):
    """There are more tiles than SMs, so that a block meets empty segments between others."""
    bounds = 128 * np.cumsum([0, *rng.integers(0, 4, 24)])
    x, w = same_format_operands(rng, format, 2 * config.block_m + 3, 2 * config.block_n + 8, int(bounds[-1]))
    result = segmented(x, w, bounds, "sm90", jnp.bfloat16, config=config)
    SegmentedProduct(x, w, bounds, "sm90").assert_is(result)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bounds", [BOUNDS, (0, K)], ids=["many", "one"])
def test_large_m(rng, backend, format, bounds):
    """At so large an M, Hopper expands an MX weight first, or transposes float32 scales."""
    x, w = same_format_operands(rng, format, 2056, 264)
    SegmentedProduct(x, w, bounds, backend).assert_is(segmented(x, w, bounds, backend))
