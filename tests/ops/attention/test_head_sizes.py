"""Checks attention on values with another head size than the keys, on wide heads, and on a latent `KVCache`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import host_normal, normal
from support.oracles import attention_gradient_oracle
from support.oracles.attention_oracle import BFLOAT16, EIGHT_BITS, Attention, every_option, precision
from support.oracles.ragged_oracle import as_stored, causal
from support.serving import filled_with_nan, skip_without_kernel


def unequal(rng, queries, keys, head_dim, value_dim, format=None, dtype=jnp.bfloat16):
    key, value = (normal(rng, 2, keys, 2, size, format=format, dtype=dtype) for size in (head_dim, value_dim))
    return normal(rng, 2, queries, 4, head_dim, dtype=dtype), key, value


@pytest.mark.parametrize(
    ("queries", "head_dim", "value_dim", "format"),
    [
        (150, 192, 128, None),
        (2, 192, 128, "mxfp8"),
        (140, 512, 512, None),
        (1, 512, 512, "nvfp4"),
        (70, 24, 72, "mxfp4"),
    ],
)
def test_head_sizes(rng, implementation, queries, head_dim, value_dim, format):
    skip_without_kernel(implementation, head_dim)
    operands = unequal(rng, queries, 200, head_dim, value_dim, format)
    options = {"is_causal": True} if queries > 100 else every_option(rng, queries, 200)
    out = jbs.dot_product_attention(*operands, **options, implementation=implementation)
    Attention.of(*operands, **options).check(out, precision(implementation))


@pytest.mark.slow_on("reference")
def test_fp8(rng, implementation):
    operands = unequal(rng, 140, 140, 96, 40)
    out = jbs.dot_product_attention(*operands, is_causal=True, compute="fp8", implementation=implementation)
    Attention.of(*operands, is_causal=True).check(out, EIGHT_BITS)


def test_shapes_without_a_batch_and_under_vmap(rng, on_cpu):
    operands = unequal(rng, 3, 5, 8, 16)
    out, residual = jax.vmap(functools.partial(jbs.dot_product_attention, return_residual=True))(*operands)
    Attention.of(*operands).check(out, precision("cpu"))
    assert residual.shape == (2, 3, 4)
    Attention.of(*operands).check(jbs.make_attention_fn()(*(x[None] for x in operands))[0], precision("cpu"))
    with pytest.raises(ValueError, match="the values need at least one channel"):
        jbs.dot_product_attention(*operands[:2], operands[2][..., :0])


@pytest.mark.parametrize(
    ("format", "head_dim", "options"),
    [
        ("mxfp8", 192, {"value_dim": 128, "page_size": 16}),
        (None, 576, {"value_dim": 512, "latent": True}),
        ("nvfp4", 56, {"value_dim": 40, "latent": True, "window": 30, "page_size": 7}),
    ],
)
@pytest.mark.slow_on("reference")
def test_a_cache(rng, implementation, format, head_dim, options):
    skip_without_kernel(implementation, head_dim, "latent" in options)
    cache = filled_with_nan(jbs.KVCache.create(2, 170, 1, head_dim, format, **options))
    query, key = (host_normal(rng, 2, 281, heads, head_dim, dtype=jnp.bfloat16) for heads in (4, 1))
    value = None if cache.latent else host_normal(rng, 2, 281, 1, cache.value_dim, dtype=jnp.bfloat16)
    keys, values = as_stored(cache, key, value)
    for start, end in [(0, 140), (140, 141), (141, 281)][: 3 if cache.window else 2]:
        new = (None if x is None else x[:, start:end] for x in (key, value))
        cache = cache.append(*new, implementation=implementation)
        out = np.asarray(cache.attend(query[:, start:end], implementation=implementation))
        for i in range(2):
            expected = causal(query[i, start:end], keys[i, :end], values[i, :end], cache.window)
            expected.check(out[i : i + 1], precision(implementation))


@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), pytest.param(24, 72, marks=pytest.mark.slow)])
def test_derivatives(rng, implementation, head_dim, value_dim):
    operands, cotangent = unequal(rng, 70, 70, head_dim, value_dim), normal(rng, 2, 70, 4, value_dim)
    attend = functools.partial(jbs.dot_product_attention, is_causal=True, implementation=implementation)
    results = jax.jit(lambda *operands: jax.vjp(attend, *operands)[1](cotangent))(*operands)
    expected = attention_gradient_oracle.gradients(cotangent, *operands, is_causal=True)
    for name, result in zip(("query", "key", "value"), results, strict=True):
        expected[name].check(result, BFLOAT16)


def test_the_tangent_of_the_values(rng, on_cpu):
    (query, key, value), tangent = unequal(rng, 3, 5, 8, 16, dtype=jnp.float32), host_normal(rng, 2, 5, 2, 16)
    _, result = jax.jvp(functools.partial(jbs.dot_product_attention, query, key), (value,), (tangent,))
    Attention.of(query, key, tangent).check(result, precision("cpu"))
