"""Checks that the kernels that append tokens leave the same cache as `quantize` and a scatter do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import abstract

THOROUGH = pytest.mark.thorough


def extreme_tokens(rng, shape, dtype):
    """Returns heads of widely varied magnitudes, with some that are zero and a few elements that are not finite."""
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-140, 120, (*shape[:-1], 1))
    x[rng.random(shape[:-1]) < 0.1] = 0
    x[rng.random(shape) < 0.002] = rng.choice([np.nan, np.inf])
    with np.errstate(over="ignore"):
        return jnp.asarray(x.astype(dtype))


@pytest.mark.parametrize(
    ("format", "head_dim", "dtype", "options"),
    [
        (None, 40, jnp.float32, {"window": 3}),
        (None, 32, jnp.bfloat16, {"dtype": jnp.float16, "page_size": 2, "window": 4}),
        (None, 64, jnp.float32, {"dtype": jnp.float32}),
        ("nvfp4", 96, jnp.bfloat16, {"page_size": 2, "num_pages": 8}),
        ("mxfp8", 128, jnp.float32, {"page_size": 4, "window": 5, "num_pages": 5}),
        pytest.param("fp8_1x128", 160, jnp.bfloat16, {}, marks=THOROUGH),
        pytest.param("fp8_row", 200, jnp.float16, {"page_size": 3}, marks=THOROUGH),
        pytest.param("mxfp6", 32, jnp.bfloat16, {"window": 7}, marks=THOROUGH),
        pytest.param("mxfp4", 64, jnp.bfloat16, {}, marks=THOROUGH),
        pytest.param("mxint8", 256, jnp.float32, {}, marks=THOROUGH),
    ],
)
@pytest.mark.parametrize(("tokens", "has_counts"), [(9, True), pytest.param(1, False, marks=THOROUGH)])
def test_a_few_tokens(rng, generated_backend, format, head_dim, dtype, options, tokens, has_counts):
    check_appends(rng, generated_backend, format, head_dim, dtype, options, tokens, has_counts)


@pytest.mark.parametrize(
    ("format", "head_dim", "options"),
    [
        ("nvfp4", 576, {"value_dim": 512, "latent": True, "page_size": 2, "num_pages": 8}),
        pytest.param(None, 40, {"window": 3, "value_dim": 72}, marks=THOROUGH),
        pytest.param("mxfp6", 320, {"page_size": 4, "window": 5, "num_pages": 5}, marks=THOROUGH),
        pytest.param("fp8_1x128", 192, {"value_dim": 128}, marks=THOROUGH),
    ],
)
@pytest.mark.parametrize("is_prompt", [True, pytest.param(False, marks=THOROUGH)])
def test_prompts_and_wide_heads(rng, generated_backend, monkeypatch, format, head_dim, options, is_prompt):
    if is_prompt:
        monkeypatch.setattr("jax_blockscale.backends.gpu.attention.append._MOST_PASSES", 0)
    check_appends(rng, generated_backend, format, head_dim, jnp.bfloat16, options, 8 + is_prompt, has_counts=True)


def check_appends(rng, backend, format, head_dim, dtype, options, tokens, has_counts):
    def jitted_append(implementation):
        return jax.jit(functools.partial(jbs.KVCache.append, implementation=implementation), donate_argnums=0)

    cache, expected = (jbs.KVCache.create(3, 7, 3, head_dim, format, **options) for _ in range(2))
    if cache.page_table is not None:  # the last sequence is short of pages, and the others' are out of order
        table = np.full(cache.page_table.size, -1)
        table[: cache.num_pages] = rng.permutation(cache.num_pages)
        cache, expected = (each.replace(page_table=table.reshape(3, -1)) for each in (cache, expected))
    ours, reference = jitted_append(backend), jitted_append("reference")
    for step in range(10):
        key, value = (extreme_tokens(rng, (3, tokens, 3, size), dtype) for size in (head_dim, cache.value_dim))
        value = None if cache.latent else value
        counts = rng.choice([-1, 0, 1, 2, 3, 20], 3) if has_counts else None
        cache, expected = ours(cache, key, value, counts), reference(expected, key, value, counts)
        for got, from_reference in zip(jax.tree.leaves(cache), jax.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(from_reference, np.float64))
        if step % 4 == 3 and has_counts:
            lengths = rng.integers(0, np.asarray(cache.lengths) + 2)
            table = None if cache.page_table is None else np.array(cache.page_table)
            if table is not None:  # the second sequence is given a page of the first, which only one may write to
                table[1, -1] = table[0, 0]
                lengths = lengths.clip(max=[7, 3, 7])
            cache, expected = (each.replace(lengths=lengths, page_table=table) for each in (cache, expected))
    assert [report.op for report in jbs.explain(ours, cache, key, value, counts)] == ["append"]


@pytest.mark.nvrtc
@pytest.mark.parametrize(("head_dim", "ops"), [(512, ["append"]), (544, ["quantize", "quantize"])])
def test_a_prompt_takes_a_kernel_unless_its_heads_are_too_wide(head_dim, ops):
    cache = jax.eval_shape(lambda: jbs.KVCache.create(2, 32, 8, head_dim, "nvfp4"))
    x = abstract(2, 17, 8, head_dim, dtype=jnp.float32)
    assert [report.op for report in jbs.explain(jbs.KVCache.append, cache, x, x, target="sm90")] == ops
