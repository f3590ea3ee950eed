"""Checks the NVIDIA kernels for heads of 512 and for latent attention: that they do not spill, and their results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.gpu.kernel_variants import build
from support.marks import on
from support.operands import abstract, host_normal, normal
from support.oracles import oracle
from support.oracles.attention_oracle import BFLOAT16, EXACT, Attention, every_option, precision, qkv
from support.oracles.ragged_oracle import as_stored, causal
from support.serving import Served, filled_with_nan

thorough = pytest.mark.thorough


def latent_cache(batch, capacity, format, head_dim=576, value_dim=512, **options):
    return jbs.KVCache.create(batch, capacity, 1, head_dim, format, value_dim=value_dim, latent=True, **options)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "format", "heads", "kernel"),
    [
        ("sm90", "nvfp4", 16, "latent_decode"),
        ("sm90", None, 128, "wide_flash"),
        pytest.param("sm90", None, 16, "latent_decode", marks=thorough),
        pytest.param("sm90", "mxfp4", 16, "latent_decode", marks=thorough),
        pytest.param("sm90", "mxfp8", 16, "latent_decode", marks=thorough),
        pytest.param("sm90", "nvfp4", 128, "wide_flash", marks=thorough),
        pytest.param("sm80", "mxfp8", 128, "wide_decode", marks=thorough),
    ],
)
def test_no_spills_to_speak_of_in_latent_attention(target, format, heads, kernel):
    """A split keeps its place in the batch on the stack, outside the loop over keys."""
    cache = jax.eval_shape(lambda: latent_cache(64, 8192, format, page_size=64))
    (report,), spilled = build(target, jbs.KVCache.attend, cache, abstract(64, 1, heads, 576))
    assert report.config["kernel"] == kernel
    assert spilled <= 64


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "dtype", "kernel"),
    [
        ("sm80", jnp.bfloat16, "wide_decode"),
        pytest.param("sm90", jnp.float16, "wide_flash", marks=thorough),
        pytest.param("sm90", jnp.float32, "wide_decode", marks=thorough),
    ],
)
def test_no_spills_in_a_prefill_with_heads_of_512(target, dtype, kernel):
    query, key = abstract(2, 4096, 16, 512, dtype=dtype), abstract(2, 4096, 2, 512, dtype=dtype)
    (report,), spilled = build(target, functools.partial(jbs.dot_product_attention, is_causal=True), query, key, key)
    assert (report.config["kernel"], report.config["splits"], spilled) == (kernel, 0, 0)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("format", "options", "is_staged"),
    [
        ("nvfp4", {"page_size": 16}, True),
        ("mxfp4", {}, True),
        ("nvfp4", {"page_size": 8}, False),
        ("nvfp4", {"head_dim": 544}, False),
        ("mxfp8", {}, False),
    ],
)
def test_which_latent_caches_are_staged(format, options, is_staged):
    cache = jax.eval_shape(lambda: latent_cache(2, 512, format, **options))
    (report,) = jbs.explain(jbs.KVCache.attend, cache, abstract(2, 1, 16, cache.head_dim), target="sm90")
    assert report.config["is_staged"] == is_staged


@pytest.mark.nvrtc
def test_larger_latent_keys_are_refused():
    cache = jax.eval_shape(lambda: latent_cache(1, 64, None, head_dim=640))
    attend = functools.partial(jbs.KVCache.attend, implementation="sm90")
    with pytest.raises(ValueError, match=r"latent keys of up to 512 \+ 64 channels, not 512 \+ 128"):
        jbs.explain(attend, cache, abstract(1, 1, 16, 640), target="sm90")


def check_cache(rng, backend, cache, lengths, queries, heads, dtype=jnp.bfloat16):
    """Fills a cache that starts as NaN up to `lengths`, and checks each sequence's attention and that it repeats."""
    random = functools.partial(host_normal, rng, len(lengths), dtype=dtype)
    key = random(max(lengths), cache.kv_heads, cache.head_dim)
    value = None if cache.latent else random(max(lengths), cache.kv_heads, cache.value_dim)
    if cache.page_table is not None:
        cache = cache.replace(page_table=rng.permutation(cache.num_pages).reshape(cache.page_table.shape))
    cache = filled_with_nan(cache).append(key, value, np.array(lengths))
    query, counts = random(queries, heads, cache.head_dim), np.minimum(lengths, queries)
    out, again = (np.asarray(cache.attend(query, query_lengths=counts, implementation=backend)) for _ in range(2))
    np.testing.assert_array_equal(again, out)
    keys, values = as_stored(cache, key, value)
    for i, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        assert not out[i, count:].any()
        if count:
            expected = causal(query[i, :count], keys[i, :length], values[i, :length], cache.window)
            expected.check(out[None, i, :count], precision(backend, dtype))


@pytest.mark.parametrize(
    ("backend", "format", "queries", "heads", "options"),
    [
        on("sm90", None, 1, 16, {"page_size": 64}),
        on("sm90", "nvfp4", 1, 16, {"page_size": 16}),
        on("sm90", "mxfp4", 3, 5, {}),
        on("sm90", "nvfp4", 2, 8, {"window": 301}),
        on("sm90", "mxfp4", 1, 16, {"window": 150, "page_size": 19}),
        on("sm90", "nvfp4", 1, 7, {"page_size": 3}),
        on("sm90", "mxfp4", 1, 16, {"head_dim": 512, "value_dim": 448}),
        on("sm90", "fp8_1x128", 2, 8, {"window": 300}),
        on("sm90", "mxfp6", 1, 3, {"head_dim": 300, "value_dim": 280, "page_size": 7}),
        on("sm90", "mxfp6_e3m2", 1, 16, {"page_size": 5}),
        on("sm90", "mxint8", 4, 4, {}),
        on("sm90", None, 1, 72, {"page_size": 16}),
        on("sm90", "nvfp4", 9, 8, {"window": 300, "page_size": 64}),
        on("sm90", "mxfp8", 40, 3, {"head_dim": 56, "value_dim": 40}),
        on("sm80", "fp8_row", 5, 7, {"page_size": 1}),
        on("sm80", "mxfp4", 1, 20, {}),
    ],
)
def test_latent_caches(rng, backend, format, queries, heads, options):
    lengths = [700, 0, 1, 65, 333]
    check_cache(rng, backend, latent_cache(len(lengths), 700, format, **options), lengths, queries, heads)


@pytest.mark.parametrize(
    ("backend", "format", "dtype", "queries"),
    [on("sm90", None, jnp.float16, 20), on("sm90", None, jnp.float32, 2), on("sm80", "nvfp4", jnp.float32, 9)],
)
def test_latent_caches_of_other_dtypes(rng, backend, format, dtype, queries):
    check_cache(rng, backend, latent_cache(2, 300, format, dtype=dtype), [300, 41], queries, 4, dtype)


@pytest.mark.parametrize(
    ("backend", "format", "heads"), [on("sm90", None, 2), on("sm90", None, 18), on("sm90", "nvfp4", 2)]
)
def test_splits_that_take_many_sequences(rng, backend, format, heads):
    lengths, sizes = rng.integers(-100, 140, 300).clip(0), {} if format else {"head_dim": 64, "value_dim": 32}
    check_cache(rng, backend, latent_cache(300, 140, format, **sizes), lengths, 1, heads)


@pytest.mark.parametrize(("backend", "capacity"), [on("sm90", 100), on("sm90", 400)])
def test_staged_codes_of_many_sequences(rng, backend, capacity):
    """A split has chunks of odd and even numbers of tiles. Sequences of up to 128 keys are not split."""
    lengths = rng.integers(-capacity // 2, capacity, 300).clip(0)
    check_cache(rng, backend, latent_cache(300, capacity, "mxfp4", page_size=20), lengths, 1, 2)


@pytest.mark.parametrize(("backend", "format"), [on("sm90", None), on("sm90", "mxfp4")])
def test_sequences_of_about_one_length_have_whole_splits(rng, backend, format):
    """Each CTA, and each of its warpgroups, takes several tiles."""
    check_cache(rng, backend, latent_cache(60, 1300, format, page_size=64), rng.integers(1250, 1301, 60), 1, 2)


@pytest.mark.parametrize(("backend", "page_size"), [on("sm90", None), on("sm90", 4)])
def test_extreme_mx_scales_in_a_latent_cache(rng, backend, page_size):
    """The last sequence has both moderate and extreme scales."""
    magnitudes = 2.0 ** np.array([-100, -50, 66, 100, 0])[:, None, None, None]
    query, key = rng.standard_normal((5, 1, 16, 576)) / magnitudes, rng.standard_normal((5, 600, 1, 576)) * magnitudes
    key[-1, 350:360, :, 64:128] *= 2.0**-90
    query, key = (x.astype(jnp.bfloat16) for x in (query, key))
    cache = latent_cache(5, 600, "mxfp4", page_size=page_size).append(key, None)
    out = cache.attend(query, implementation=backend)
    Attention.of(query, *as_stored(cache, key, None)).check(out, BFLOAT16)


@pytest.mark.parametrize(("backend", "format", "queries"), [on("sm90", "mxfp8", 1), on("sm90", None, 50)])
def test_caches_with_heads_of_512(rng, backend, format, queries):
    cache = jbs.KVCache.create(3, 400, 2, 512, format, page_size=16)
    check_cache(rng, backend, cache, [400, 0, 77], queries, 6)


@pytest.mark.parametrize(
    ("backend", "queries", "dtype"),
    [on("sm90", 6, jnp.bfloat16), on("sm90", 190, jnp.bfloat16), on("sm80", 190, jnp.float16)],
)
def test_every_option(rng, backend, queries, dtype):
    operands, options = qkv(rng, 2, queries, 400, 4, 2, 512, dtype), every_option(rng, queries, 400)
    out = jbs.dot_product_attention(*operands, **options, implementation=backend)
    Attention.of(*operands, **options).check(out, precision(backend, dtype))


@pytest.mark.parametrize(("backend", "queries"), [on("sm90", 2200), on("sm80", 600)])
def test_a_causal_prefill_that_is_not_split(rng, backend, queries):
    query, key, value = qkv(rng, 1, queries, queries, 8, 2, 320)
    attend = functools.partial(jbs.dot_product_attention, is_causal=True, implementation=backend)
    assert not jbs.explain(attend, query, key, value)[0].config["splits"]
    last_head = (x[:, :, -1:] for x in (query, key, value))
    Attention.of(*last_head, is_causal=True).check(attend(query, key, value)[:, :, -1:], BFLOAT16)


@pytest.mark.parametrize(("backend", "queries"), [on("sm90", 2), on("sm90", 40)])
@pytest.mark.parametrize(
    "formats",
    [("mxfp6_e2m3", "nvfp4"), ("nvfp4", "mxint8"), ("fp8_row", "mxfp8_e5m2"), ("mxfp4", "fp8_1x128")],
    ids=str,
)
def test_any_codes_in_keys_and_values_of_two_formats(rng, backend, queries, formats):
    key, value = (oracle.random_quantized(rng, format, (1, 100, 2, 512)) for format in formats)
    operands, scale = (normal(rng, 1, queries, 4, 512), key, value), 0.05 / np.sqrt(np.mean(oracle.values(key) ** 2))
    out = jbs.dot_product_attention(*operands, scale=scale, implementation=backend)
    Attention.of(*operands, scale=scale).check(out, BFLOAT16)


@pytest.mark.parametrize(("backend", "queries"), [on("sm90", 2), on("sm90", 40)])
def test_extreme_mx_scales(rng, backend, queries):
    """Each head has different scales, and the last has both moderate and extreme ones among its values."""
    magnitudes = 2.0 ** np.array([-100, -56, -50, 55, 66, 100, 0])[:, None]
    query, key, value = (oracle.values(x) for x in qkv(rng, 1, queries, 100, 7, 7, 512))
    value[:, 50:60, -1, 300:] *= 2.0**100
    key, value = (jbs.quantize((x * magnitudes).astype(np.float32), "mxfp4") for x in (key, value))
    operands = jnp.asarray(query / magnitudes, jnp.bfloat16), key, value
    Attention.of(*operands).check(jbs.dot_product_attention(*operands, implementation=backend), BFLOAT16)


@pytest.mark.parametrize(("backend", "format"), [on("sm90", None), on("sm80", "fp8_1x128")])
def test_the_highest_precision(rng, backend, format):
    operands = qkv(rng, 1, 11, 300, 4, 2, 512, jnp.float32, format)
    Attention.of(*operands).check(
        jbs.dot_product_attention(*operands, precision="highest", implementation=backend), EXACT
    )


@pytest.mark.parametrize(
    ("backend", "format", "head_dim", "options"),
    [
        on("sm90", "nvfp4", 576, {"heads": 3, "has_sinks": True}),
        on("sm90", "mxfp4", 576, {"heads": 1, "drafts": 8, "window": 100, "logits_soft_cap": 3.0}),
        on("sm90", None, 576, {"heads": 18, "window": 100}),
        on("sm90", "mxfp8", 512, {"heads": 2, "drafts": 8}),
        on("sm80", None, 576, {"heads": 2, "drafts": 8, "logits_soft_cap": 3.0}),
    ],
)
def test_ragged_steps(rng, backend, format, head_dim, options):
    pool = jbs.KVPool.create(110, 16, 1, head_dim, format, value_dim=512, latent=head_dim > 512)
    served = Served(rng, backend, pool, **options)
    for counts in [0, 150, 1, 0, 33, 7], [3, 130, 1, 0, 16, 0], [1] * 6, [0] * 6, [70, 5, 17, 1, 0, 8]:
        served.step(counts)
    served.model.check(served.pool)
