"""Tests the contract of `ragged_dot`, the M-grouped matmul, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.operands import host_normal, normal, random_weight
from support.oracles import oracle

pytestmark = pytest.mark.every_isa

INT32_MAX = 2**31 - 1


@pytest.fixture
def ragged_dot(implementation):
    return functools.partial(jbs.ragged_dot, implementation=implementation)


def expert_operands(rng, batch=(), m=150, k=96, n=70, experts=4, format="nvfp4"):
    """Returns x, and a prepared weight and a bias for each expert."""
    w = jbs.prepare(random_weight(rng, format, *batch, experts, k, n))
    return normal(rng, *batch, m, k), w, normal(rng, *batch, experts, n)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("x_format", "format"),
    [
        *((None, format) for format in ("mxfp4", "nvfp4", "mxfp6_e3m2", "mxint8", "fp8_128x128", "fp8_row")),
        ("fp8_1x128", "fp8_128x128"),
        ("fp8_1x128", "mxfp4"),
        pytest.param("mxfp8_e4m3", "mxfp8_e4m3", marks=pytest.mark.gfx950_sample),
        ("nvfp4", "nvfp4"),
    ],
)
def test_formats(rng, ragged_dot, x_format, format):
    x, sizes, bias = normal(rng, 150, 200), np.array([7, 0, 110, 30]), normal(rng, 4, 130)
    w = random_weight(rng, format, 4, 200, 130)
    result = ragged_dot(x, w, sizes, bias=bias, input_format=x_format, out_dtype=jnp.float32)
    if x_format is not None:
        x = jbs.quantize(x, x_format, tensor_scale="row" if x_format == "nvfp4" else None)
        np.testing.assert_array_equal(ragged_dot(x, w, sizes, bias=bias, out_dtype=jnp.float32), result)
    oracle.RaggedProduct(x, w, sizes, bias, is_tight=x_format is None).assert_is(result)


@pytest.mark.gfx950_sample
def test_any_sizes_and_offsets_share_one_compilation(rng, ragged_dot):
    x, w, bias = expert_operands(rng, experts=3)
    layer = jax.jit(lambda x, w, sizes, offset: ragged_dot(x, w, sizes, group_offset=offset, bias=bias))
    compiled = layer.lower(x, w, np.zeros(5, np.int32), np.int32(0)).compile()
    all_sizes = [[10, 20, 30, 40, 50], [0] * 5, [0, 0, 150, 0, 0], [1, 1, 1, 1, 1], [100, 100, 100, 100, 100]]
    all_sizes += [[-5, 9, -INT32_MAX - 1, 8, 7], [3, INT32_MAX, INT32_MAX, INT32_MAX, 2], [INT32_MAX] * 5]
    for sizes in all_sizes:
        for offset in (0, 1, 2, 4, 5, -1, -3, INT32_MAX, -INT32_MAX - 1):
            result = compiled(x, w, np.array(sizes, np.int32), np.int32(offset))
            oracle.RaggedProduct(x, w, sizes, bias, offset).assert_is(result, (sizes, offset))


def test_only_the_local_experts_rows_are_filled(ragged_dot):
    w = jbs.quantize(jnp.ones((2, 32, 3)), "mxfp4", axis=1)
    result = ragged_dot(jnp.ones((8, 32)), w, [2, 3, 1, 2], group_offset=jnp.array([2]))
    np.testing.assert_array_equal(result[:, 0], [0, 0, 0, 0, 0, 32, 32, 32])


def test_wide_integers_do_not_wrap_into_range(rng, ragged_dot):
    x, w, _ = expert_operands(rng)
    for sizes in (np.array([5, -(2**32) + 9, 2**32 + 1, 4]), jnp.array([5, 2**32 - 1, 3, 3], jnp.uint32)):
        oracle.RaggedProduct(x, w, sizes).assert_is(ragged_dot(x, w, sizes))


def test_more_groups_than_a_warp_has_lanes(rng, ragged_dot):
    x, w, bias = expert_operands(rng, m=200, k=32, n=8, experts=70)
    sizes = rng.poisson(1.5, 140)
    oracle.RaggedProduct(x, w, sizes, bias, 37).assert_is(ragged_dot(x, w, sizes, group_offset=37, bias=bias))


def test_nan_stays_in_its_row_and_its_expert(rng, ragged_dot):
    x, plain, bias = (host_normal(rng, *shape, dtype=jnp.bfloat16) for shape in [(40, 64), (4, 64, 20), (4, 20)])
    x[9, 3] = plain[1] = plain[2, 5, 7] = bias[1] = np.nan
    x[35:] = np.inf
    w, sizes = jbs.quantize(plain, "mxfp4", axis=1), [10, 0, 20, 5]
    result = ragged_dot(x, w, sizes, bias=bias)
    oracle.RaggedProduct(x, w, sizes, bias).assert_is(result)
    assert np.isnan(oracle.values(result)).sum() == 20 + 20


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(("m", "k", "n", "experts"), [(0, 32, 4, 2), (5, 0, 4, 2), (5, 32, 0, 2), (5, 32, 4, 0)])
def test_empty_operands(rng, ragged_dot, m, k, n, experts):
    x, w, bias = expert_operands(rng, (), m, k, n, experts, "mxfp4")
    sizes = [2] * experts
    oracle.RaggedProduct(x, w, sizes, bias).assert_is(ragged_dot(x, w, sizes, bias=bias))


def test_plain_operands_and_a_shared_bias(rng):
    x, w, bias, sizes = normal(rng, 20, 40), normal(rng, 3, 40, 9), normal(rng, 9), [4, 0, 11]
    oracle.RaggedProduct(x, w, sizes, bias).assert_is(jbs.ragged_dot(x, w, sizes, bias=bias))


def softmax(y):
    return np.exp(y) / np.exp(y).sum(-1, keepdims=True)


# Each entry returns an epilogue and its expected result. It takes the float64 matmul, a residual, and a function that
# zeroes the rows in no group.
EPILOGUES = {
    "fused": lambda y, r, keep: (
        lambda y: (jbs.swiglu(y + r), (y + jnp.arange(len(y))[:, None]).mT, y < 1),
        (keep(epilogue_cases.swiglu(y + oracle.values(r))), keep(y + np.arange(len(y))[:, None]).T, keep(y < 1)),
    ),
    "unfused": lambda y, r, keep: (
        lambda y: (
            jax.nn.softmax(y).T,
            jax.nn.softmax(y).reshape(2, -1),
            jax.nn.softmax(y.T, axis=0),
            (y + 1).max(1) + 1,
        ),
        (keep(softmax(y)).T, keep(softmax(y)).reshape(2, -1), keep(softmax(y)).T, keep(y + 2).max(1)),
    ),
    "folded rows": lambda y, r, keep: (
        lambda y: (jax.nn.softmax(y.reshape(8, 9, 72)), jax.nn.softmax(y.reshape(144, 36)).T),
        (keep(softmax(y)).reshape(8, 9, 72), keep(softmax(y.reshape(144, 36)).reshape(72, 72)).reshape(144, 36).T),
    ),
    "across rows": lambda y, r, keep: (lambda y: (y + 1).mean(0), keep(y + 1).mean(0)),
    "moved": lambda y, r, keep: (lambda y: (y + 1)[::-1], keep(y + 1)[::-1]),
}


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_leave_zeros_outside_the_groups(rng, epilogue_backend, name):
    """The result is square, so that its shape does not tell M from N."""
    x, w, _ = epilogue_cases.operands(rng, (72, 64), (2, 64, 72))
    sizes, bias, residual = [9, 21, 33, 4], eighths(rng, 2, 72), eighths(rng, 72, 72)
    is_kept = oracle.experts_of_rows(sizes, 72, 2, 1)[:, None] >= 0
    y = oracle.RaggedProduct(x, w, sizes, bias, 1).exact
    epilogue, expected = EPILOGUES[name](y, residual, lambda y: np.where(is_kept, y, np.zeros_like(y)))
    options = {"bias": bias, "epilogue": epilogue, "out_dtype": jnp.float32, "implementation": epilogue_backend}
    assert_close(jbs.ragged_dot(x, w, sizes, group_offset=1, **options), expected)


@pytest.mark.parametrize("size", [0, 1])
def test_an_unfused_epilogue_on_a_lone_row(rng, size):
    x, w, _ = expert_operands(rng, m=1, experts=1)
    result = jbs.ragged_dot(x, w, [size], epilogue=jax.nn.softmax, out_dtype=jnp.float32)
    assert result.sum() == pytest.approx(size)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("out_format", ["mxfp8", "fp8_1x128", "nvfp4"])
def test_quantized_results(rng, ragged_dot, out_format):
    """The epilogue does not end in a multiply and an add, which XLA on a CPU may make an FMA in only one call."""
    x, w, bias = expert_operands(rng, n=300)
    layer = functools.partial(ragged_dot, x, w, [50, 3, 0, 80], bias=bias, epilogue=lambda y: jbs.swiglu(y + 1))
    plain = layer(out_dtype=jnp.float32)
    assert not np.asarray(plain)[133:].any()
    oracle.assert_same_bytes(layer(out_format=out_format, out_dtype=jnp.float32), jbs.quantize(plain, out_format))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("mapped", ["x", "w", "bias", "sizes", "offset", "x w bias sizes offset"])
def test_vmap(rng, ragged_dot, mapped):
    x, w, bias = expert_operands(rng, (3,), m=30, experts=2)
    stacks = {"x": x, "w": w, "sizes": rng.integers(0, 12, (3, 4)), "bias": bias, "offset": np.array([1, 0, 2])}
    axes = [0 if name in mapped.split() else None for name in stacks]

    def taken(index):
        return [stack[0 if axis is None else index] for stack, axis in zip(stacks.values(), axes, strict=True)]

    layer = jax.vmap(lambda x, w, sizes, bias, offset: ragged_dot(x, w, sizes, bias=bias, group_offset=offset), axes)
    for index, result in enumerate(np.asarray(layer(*taken(slice(None))))):
        oracle.RaggedProduct(*taken(index)).assert_is(result)


def test_nested_vmap_and_a_mapped_epilogue(rng, ragged_dot):
    x, w, _ = expert_operands(rng, (2,), m=30, experts=2)
    sizes, shifts = rng.integers(0, 15, (3, 2)), jnp.array([0.0, 1.0])

    def layer(w, sizes, shift):
        return ragged_dot(x[0], w, sizes, epilogue=lambda y: y + shift, out_dtype=jnp.float32)

    results = jax.vmap(jax.vmap(jax.vmap(layer, (None, None, 0)), (0, None, None)), (None, 0, None))(w, sizes, shifts)
    for i, j, k in np.ndindex(results.shape[:3]):
        oracle.RaggedProduct(x[0], w[j], sizes[i], shifts[k]).assert_is(np.asarray(results)[i, j, k])


def test_experts_sharded_over_devices(rng):
    x, w, bias = expert_operands(rng, experts=8)
    sizes = rng.integers(0, 18, 8)

    def shard(w, bias):
        offset = 2 * jax.lax.axis_index("experts")
        return jax.lax.psum(jbs.ragged_dot(x, w, sizes, group_offset=offset, bias=bias), "experts")

    stacks = jax.tree.map(lambda leaf: np.asarray(leaf).reshape(4, 2, *leaf.shape[1:]), (w, bias))
    result = jax.pmap(shard, "experts", devices=jax.devices("cpu")[:4])(*stacks)
    oracle.RaggedProduct(x, w, sizes, bias).assert_is(np.asarray(result)[0])
