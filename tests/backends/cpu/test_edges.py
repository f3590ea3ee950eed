"""Runs each CPU kernel at sizes that end inside its vectors, tiles and tasks. CI does so under `make sanitize`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import normal, random_weight
from support.oracles import oracle
from support.oracles.attention_oracle import EIGHT_BITS, EXACT, Attention, every_option, qkv
from support.oracles.ragged_oracle import as_stored, causal

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.every_isa,
    pytest.mark.parametrize("implementation", ["cpu"], indirect=True),
]
DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]
# The formats rotate through the dtypes of plain values.
formats = pytest.mark.parametrize(("format", "dtype"), [(f, DTYPES[i % 3]) for i, f in enumerate(oracle.FORMATS)])


def check_matmuls(rng, implementation, format, dtypes, sizes, input_format=None):
    for n, k, counts in sizes:
        w, bias = jbs.prepare(random_weight(rng, format, k, n)), normal(rng, n)
        for dtype in dtypes:
            for m in counts:
                x = normal(rng, m, k, dtype=dtype, format=input_format)
                result = jbs.matmul(x, w, bias=bias, out_dtype=jnp.float32, implementation=implementation)
                oracle.assert_product(result, x, w, bias, is_tight=input_format is None)


@formats
def test_matmul(rng, implementation, format, dtype):
    """Up to four rows are multiplied directly, and more by panels, which are bfloat16 if the ISA has that."""
    check_matmuls(rng, implementation, format, dict.fromkeys([jnp.bfloat16, dtype]), [(65, 129, (1, 3, 13))])


@pytest.mark.parametrize("input_format", [None, "mxint8"])
@pytest.mark.parametrize("format", oracle.FP4)
def test_matmul_of_four_bits(rng, implementation, format, input_format):
    sizes = [(1, 1, (1, 97)), (63, 577, (1, 2, 7)), (64, 64, (1, 33))]
    check_matmuls(rng, implementation, format, [jnp.bfloat16], sizes, input_format)


@pytest.mark.parametrize("format", ["int4_g64", "uint4_g32", "uint4_g128"])
def test_matmul_of_integers(rng, implementation, format):
    """A vector's scales or zero points are fewer bytes than one load, and the last of them end the weight."""
    for input_format, counts in (None, (1, 3)), ("mxint8", (2,)):
        check_matmuls(rng, implementation, format, [jnp.bfloat16], [(64, 65, counts)], input_format)


@pytest.mark.parametrize("input_format", [None, "mxint8"])
def test_ragged_dot(rng, implementation, input_format):
    x, w, bias = normal(rng, 40, 70, format=input_format), random_weight(rng, "mxfp4", 4, 70, 33), normal(rng, 4, 33)
    for sizes in [1, 0, 5, 34], [0, 1, 0, 1], [0, 0, 0, 2**31 - 1]:
        result = jbs.ragged_dot(x, w, np.int32(sizes), bias=bias, out_dtype=jnp.float32, implementation=implementation)
        oracle.RaggedProduct(x, w, sizes, bias, is_tight=input_format is None).assert_is(result)


@pytest.mark.parametrize("input_format", [None, "mxint8"])
@pytest.mark.parametrize("m", [1, 7])
def test_activations_of_any_size_spoil_only_their_row(rng, implementation, m, input_format):
    """These values would overflow a conversion to integers, or a shift by an exponent."""
    extremes = [np.nan, np.inf, 3e38, 2.0**64, 2.0**-100, 2.0**-133, 0, 1]
    x = jnp.asarray((np.reshape(extremes, (-1, 1, 1)) * rng.uniform(-1, 1, (m, 40))).astype(jnp.bfloat16))
    x, w = (
        x if input_format is None else jbs.quantize(x, input_format),
        random_weight(rng, "mxfp4", len(extremes), 40, 5),
    )
    result = jbs.matmul(x, w, out_dtype=jnp.float32, implementation=implementation)
    assert not np.isfinite(result[:2]).any()
    oracle.assert_product(result[-2:], x[-2:], w[-2:], is_tight=input_format is None)


@functools.partial(jax.jit, static_argnames=("format", "axis", "rule", "implementation"))
def there_and_back(x, key, format, axis, rule, implementation):
    q = jbs.quantize(x, format, axis=axis, scale_rule=rule, key=key, implementation=implementation)
    return q, jbs.dequantize(q, implementation=implementation)


@formats
@pytest.mark.parametrize(("shape", "axis"), [((1, 1), -1), ((2, 33, 257), -1), ((17, 129), -2)])
def test_quantize_and_dequantize(rng, implementation, format, dtype, shape, axis):
    """The long rows round stochastically, choose among scales, and have a matrix of extremes beside them."""
    x, key, rule, definition = rng.standard_normal(shape), None, None, oracle.FORMATS[format]
    if len(shape) == 3:
        x[0, :5, 0] = np.nan, np.inf, jnp.finfo(dtype).max, jnp.finfo(dtype).smallest_subnormal, 0
        x[0, 3:5, 1:], key, rule = 0, jax.random.key(0), None if definition.scale_values is None else "mse"
    q, back = there_and_back(x := x.astype(dtype), key, format, axis, rule, implementation)

    def last_matrix(array):
        return array.reshape(-1, *array.shape[-2:])[-1]

    scales = last_matrix(oracle.element_scales(q).swapaxes(axis, -1))
    x, stored, back = (last_matrix(oracle.values(array)) for array in (x, q, back))
    nearest, codes = (
        np.searchsorted(definition.grid, np.abs(oracle.round_to_grid(a / scales, definition.grid))) for a in (x, stored)
    )
    assert np.abs(codes - nearest).max() <= (key is not None)
    assert (stored * x >= 0).all()
    np.testing.assert_allclose(
        back, stored, rtol=float(jnp.finfo(dtype).eps), atol=float(jnp.finfo(dtype).smallest_subnormal)
    )


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp8_e5m2", "fp8_1x128"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 65, 130)])
def test_repacking(rng, implementation, format, shape):
    """Repacking from one prepared layout to another both reads tiles and writes them."""
    q = random_weight(rng, format, *shape)
    again = jbs.prepare(jbs.prepare(q, target="sm90"), target=implementation)
    oracle.assert_same_bytes(jbs.unprepare(again), q)


@pytest.mark.parametrize(
    ("format", "dtype", "size"),
    [
        (None, jnp.bfloat16, 1),
        (None, jnp.float16, 17),
        (None, jnp.float32, 15),
        ("mxfp4", jnp.float32, 33),
        ("nvfp4", jnp.float32, 7),
        ("mxfp6_e3m2", jnp.float32, 5),
        ("mxint8", jnp.float32, 31),
        ("fp8_row", jnp.float32, 19),
    ],
)
@pytest.mark.parametrize(("queries", "keys"), [(1, 129), (22, 3)])
def test_attention(rng, implementation, format, dtype, size, queries, keys):
    operands = qkv(rng, 1, queries, keys, 3, 1, size, dtype, format)
    Attention.of(*operands).check(jbs.dot_product_attention(*operands, implementation=implementation), EXACT)


@pytest.mark.parametrize(("compute", "precision"), [(None, EXACT), ("fp8", EIGHT_BITS)])
def test_attention_with_every_option(rng, implementation, compute, precision):
    operands, options = qkv(rng, 2, 5, 131, 4, 2, 9), every_option(rng, 5, 131)
    result = jbs.dot_product_attention(*operands, **options, compute=compute, implementation=implementation)
    Attention.of(*operands, **options).check(result, precision)


@pytest.mark.parametrize(("format", "page_size"), [("mxfp4", 7), (None, None)])
def test_a_full_cache(rng, implementation, format, page_size):
    query, key, value = qkv(rng, 2, 21, 21, 2, 2, 24)
    cache = jbs.KVCache.create(2, 21, 2, 24, format, page_size=page_size)
    result = cache.append(key, value, implementation=implementation).attend(query, implementation=implementation)
    stored = (jbs.quantize(x, format) if format else x for x in (key, value))
    Attention.of(query, *stored, is_causal=True).check(result, EXACT)


@pytest.mark.parametrize(("format", "head_dim", "value_dim"), [(None, 31, 30), ("mxfp6", 64, 33), ("nvfp4", 32, 32)])
def test_a_full_latent_cache(rng, implementation, format, head_dim, value_dim):
    query, key, _ = qkv(rng, 1, 3, 128, 2, 1, head_dim)
    cache = jbs.KVCache.create(1, 128, 1, head_dim, format, value_dim=value_dim, latent=True, page_size=8)
    result = cache.append(key, None, implementation=implementation).attend(query, implementation=implementation)
    causal(query[0], *as_stored(cache, key[0], None)).check(result, EXACT)
