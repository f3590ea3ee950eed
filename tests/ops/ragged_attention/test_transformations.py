"""Checks a step under `vmap`, `scan`, `grad`, `explain` and donation, on empty operands, and on wrong arguments."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import abstract, host_normal
from support.oracles.attention_oracle import precision
from support.oracles.ragged_oracle import Pages, as_stored
from support.serving import skip_without_kernel

INDICES = np.array([3, 2]), np.array([[2, 0], [1, -1]]), np.array([0, 3, 5])


def small_pool(format="mxfp4"):
    return jbs.KVPool.create(3, 2, 1, 32, format)


@pytest.mark.gfx950_sample
@pytest.mark.slow_on("reference")
def test_layers_map_and_scan(rng, implementation):
    def layer(pool, query, key):
        return jbs.ragged_paged_attention(query, key, -key, pool, *INDICES, implementation=implementation)

    empty, (query, key) = small_pool(), host_normal(rng, 2, 3, 6, 1, 32, dtype=jnp.bfloat16)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), empty)
    mapped = jax.jit(jax.vmap(layer, (None, 1, 0)))(empty, query.swapaxes(0, 1), key)
    for out, pools in mapped, jax.lax.map(lambda each: layer(*each), (stacked, query, key)):
        for i in range(3):
            model = Pages(empty)
            expected = model.step(query[i], *as_stored(empty, key[i], -key[i]), *INDICES)
            expected.check(np.asarray(out)[i], None, precision(implementation))
            model.check(jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], pools))


def test_a_traced_scale(rng, on_cpu):
    x, pool = host_normal(rng, 6, 1, 32), small_pool()
    out, _ = jax.jit(lambda scale: jbs.ragged_paged_attention(x, x, x, pool, *INDICES, scale=scale))(0.5)
    Pages(pool).step(x, *as_stored(pool, x, x), *INDICES, scale=0.5).check(out, None, precision("cpu"))


@pytest.mark.parametrize(("tokens", "sequences", "pages"), [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_no_tokens_sequences_or_pages(implementation, tokens, sequences, pages):
    x, pool = np.ones((tokens, 1, 32), jnp.bfloat16), small_pool()
    indices = (np.zeros(shape, int) for shape in (sequences, (sequences, pages), sequences + 1))
    options = {"mask": np.ones((tokens, 0), bool), "return_residual": True, "implementation": implementation}
    (out, residual), after = jbs.ragged_paged_attention(x, x, x, pool, *indices, **options)
    np.testing.assert_array_equal(out, np.zeros_like(x), strict=True)
    np.testing.assert_array_equal(residual, np.full((tokens, 1), -np.inf, np.float32), strict=True)
    Pages(pool).check(after)


@pytest.mark.parametrize(
    ("format", "head_dim", "sizes"),
    [(None, 128, {}), ("fp8_128x128", 128, {}), ("nvfp4", 576, {"value_dim": 512, "latent": True})],
)
@pytest.mark.slow_on("reference")
def test_memory_follows_the_tokens_and_not_the_pool_or_the_table(implementation, format, head_dim, sizes):
    """A GPU's split-KV partials take up to about 17 MB for latent keys, however small the pool is."""

    def step(pool, pages, query, key, value, *indices):
        pool = pool.copy_pages(pages, pages + 7)
        return jbs.ragged_paged_attention(query, key, value, pool, *indices, implementation=implementation)

    skip_without_kernel(implementation, head_dim, latent=bool(sizes))
    pool = jax.eval_shape(lambda: jbs.KVPool.create(2**16, 16, 2, head_dim, format, **sizes))
    x = abstract(64, 2, head_dim)
    pages, *indices = (abstract(*shape, dtype=jnp.int32) for shape in ([4], [32], [32, 2**13], [33]))
    lowered = jax.jit(step, donate_argnums=0).lower(pool, pages, x, x, None if sizes else x, *indices)
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes >= pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 20


def test_a_cpu_runs_its_attention_kernel():
    x = abstract(6, 1, 32)
    step, *tiles = jbs.explain(jbs.ragged_paged_attention, x, x, x, small_pool(None), *INDICES, target="cpu")
    assert (step.op, step.implementation, step.config["query"]) == ("ragged_paged_attention", "cpu", "bfloat16[6,1,32]")
    assert [(report.op, report.implementation) for report in tiles] == [("attention", "cpu")] * 2


@pytest.mark.nvrtc
def test_a_gpu_says_why_it_has_no_kernel():
    x, pool = abstract(6, 1, 1024), jbs.KVPool.create(3, 2, 1, 1024, None)
    reports = jbs.explain(jbs.ragged_paged_attention, x, x, x, pool, *INDICES, target="sm90")
    assert {report.implementation for report in reports} == {"reference"}
    named = functools.partial(jbs.ragged_paged_attention, implementation="sm90")
    with pytest.raises(ValueError, match=re.escape(f"cannot run this: {reports[0].config['reason']}")):
        jbs.explain(named, x, x, x, pool, *INDICES, target="sm90")


@pytest.mark.parametrize("format", [None, "fp8_128x128"])
@pytest.mark.parametrize("argument", range(3))
def test_there_is_no_derivative(format, argument):
    def total(*tokens):
        return jbs.ragged_paged_attention(*tokens, small_pool(format), *INDICES)[0].sum()

    with pytest.raises(TypeError, match="ragged_paged_attention cannot be differentiated; use dot_product_attention"):
        jax.eval_shape(jax.grad(total, argument), *[abstract(6, 1, 32)] * 3)


X = np.ones((6, 1, 32), np.float32)
LATENT = {"pool": jax.eval_shape(lambda: jbs.KVPool.create(3, 2, 1, 32, None, value_dim=8, latent=True))}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pool": None}, TypeError, "pool must be a KVPool, not NoneType"),
        ({"query": X[None]}, ValueError, "query must be [T, a multiple of 1, 32], not (1, 6, 1, 32)"),
        ({"query": X[:, :0]}, ValueError, "query must be [T, a multiple of 1, 32]"),
        ({"key": X[:5], "value": X[:5]}, ValueError, "key and value must both be [6, 1, 32]"),
        ({"value": X[..., :8]}, ValueError, "their shapes are (6, 1, 32) and (6, 1, 8)"),
        ({"value": None}, TypeError, "value must be an array, not NoneType"),
        (LATENT, ValueError, "value must be None, since latent values are the keys' first 8 channels"),
        (LATENT | {"key": X[0], "value": None}, ValueError, "key must be [6, 1, 32], but its shape is (1, 32)"),
        ({"cu_q_lens": [0, 3]}, ValueError, "must be [B], [B, pages] and [B + 1]"),
        ({"page_indices": [0, 1]}, ValueError, "their shapes are (2,), (2,) and (3,)"),
        ({"kv_lens": [3.0, 2.0]}, TypeError, "kv_lens must hold integers"),
        ({"window": 0}, ValueError, "window=0 must be at least 1"),
        ({"mask": np.ones((6, 2))}, TypeError, "mask must hold booleans"),
        ({"mask": np.ones((2, 2), bool)}, ValueError, "mask must be [6, n]"),
        ({"sinks": np.ones(2)}, ValueError, "sinks must have a logit for each query head"),
        ({"logits_soft_cap": 0.0}, ValueError, "must be positive"),
        ({"implementation": "tpu"}, ValueError, "implementation='tpu' must be None or one of"),
    ],
)
def test_errors(changes, error, message):
    indices = dict(zip(("kv_lens", "page_indices", "cu_q_lens"), INDICES, strict=True))
    with pytest.raises(error, match=re.escape(message)):
        jbs.ragged_paged_attention(**{"query": X, "key": X, "value": X, "pool": small_pool(None), **indices, **changes})
