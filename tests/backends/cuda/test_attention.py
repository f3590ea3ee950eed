"""Checks that the NVIDIA attention kernels compile without spills and, on a GPU, their tile shapes and schedules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.gpu.kernel_variants import build
from support.marks import on
from support.operands import abstract, normal
from support.oracles import oracle
from support.oracles.attention_oracle import BFLOAT16, EIGHT_BITS, EXACT, TWO_TERMS, Attention, qkv

slow = pytest.mark.slow


@pytest.fixture(params=[on("sm90"), on("sm80")])  # the other back ends share sm80's kernels
def backend(request):
    return request.param


@pytest.fixture
def attend(backend):
    return functools.partial(jbs.dot_product_attention, implementation=backend)


@pytest.fixture
def largest_tiles(monkeypatch):
    """Gives a causal call of 2048 keys the tiles of a longer one."""
    monkeypatch.setattr("jax_blockscale.backends.cuda.sm90.attention.flash._LONG_CAUSAL", 2048)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("size", "dtype", "format", "options"),
    [
        (128, jnp.bfloat16, None, {}),
        pytest.param(128, jnp.bfloat16, None, {"compute": "fp8", "is_causal": True}, marks=slow),
        pytest.param(64, jnp.float16, None, {"is_causal": True, "logits_soft_cap": 30}, marks=slow),
        pytest.param(200, jnp.float32, "mxfp6", {"compute": "fp8"}, marks=slow),
        pytest.param(128, jnp.bfloat16, "nvfp4", {}, marks=slow),
        pytest.param(96, jnp.bfloat16, None, {"segment_ids": np.zeros(8192, int)}, marks=slow),
    ],
)
def test_no_spills_in_the_flash_kernel_of_sm90(size, dtype, format, options):
    key = abstract(2, 8192, 4, size, dtype=dtype, format=format)
    attend = functools.partial(jbs.dot_product_attention, **options)
    (report,), spilled = build("sm90", attend, abstract(2, 8192, 16, size, dtype=dtype), key, key)
    assert (report.op, report.config["kernel"], spilled) == ("attention", "flash", 0)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("format", "size", "queries", "options"),
    [
        ("mxfp8", 128, 1, {"page_size": 64}),
        pytest.param("nvfp4", 128, 1, {}, marks=slow),
        pytest.param("mxfp4", 64, 4, {"window": 128}, marks=slow),
        pytest.param("fp8_1x128", 256, 1, {}, marks=slow),
    ],
)
def test_no_spills_to_speak_of_in_the_decode_kernel(format, size, queries, options):
    """A split keeps its place in the batch on the stack, outside the loop over keys."""
    cache = jax.eval_shape(lambda: jbs.KVCache.create(32, 8192, 8, size, format, **options))
    (report,), spilled = build("sm90", jbs.KVCache.attend, cache, abstract(32, queries, 32, size))
    assert report.config["kernel"] == "decode"
    assert spilled <= 64 * bool(report.config["splits"])


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("queries", "format", "precision"),
    [(1, None, "highest"), pytest.param(1, "nvfp4", None, marks=slow), pytest.param(512, None, None, marks=slow)],
)
def test_no_spills_with_operands_in_several_terms(queries, format, precision):
    query, key = (
        abstract(2, queries, 8, 64, dtype=jnp.float32),
        abstract(2, 512, 2, 64, dtype=jnp.float32, format=format),
    )
    (report,), spilled = build(
        "sm90", functools.partial(jbs.dot_product_attention, precision=precision), query, key, key
    )
    assert (report.config["terms"], spilled) == (3 if precision else 2, 0)


@pytest.mark.nvrtc
@pytest.mark.parametrize(("size", "compute", "largest"), [(544, None, 512), (320, "fp8", 256)])
def test_larger_heads_are_left_to_the_reference(size, compute, largest):
    x, attend = abstract(1, 4, 1, size), functools.partial(jbs.dot_product_attention, compute=compute)
    assert jbs.explain(attend, x, x, x, target="sm90")[0].implementation == "reference"
    with pytest.raises(ValueError, match=f"heads of up to {largest}"):
        jbs.explain(functools.partial(attend, implementation="sm90"), x, x, x, target="sm90")


def check_heads(out, operands, heads, precision, **options):
    group = operands[0].shape[2] // operands[1].shape[2]
    for head in heads:
        own = operands[0][:, :, head : head + 1], *(x[:, :, head // group : head // group + 1] for x in operands[1:])
        Attention.of(*own, **options).check(out[:, :, head : head + 1], precision)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"local_window_size": (300, 40)}], ids=str)
@pytest.mark.parametrize(
    ("size", "format", "compute"),
    [(size, *kind) for size in (64, 128, 256) for kind in [(None, None), (None, "fp8"), ("mxfp4", None)]],
)
@pytest.mark.usefixtures("largest_tiles")
def test_ctas_that_take_many_work_tiles(rng, attend, size, format, compute, options):
    operands = qkv(rng, 2, 2100, 2200, 18, 6, size, format=format)
    options = {**options, "query_seq_lengths": [2100, 700], "key_value_seq_lengths": [2177, 1000]}
    out = attend(*operands, **options, compute=compute)
    check_heads(out, operands, [0, 17], EIGHT_BITS if compute else BFLOAT16, **options)
    whole = jbs.dot_product_attention(*operands, **options, compute=compute, implementation="reference")
    np.testing.assert_allclose(oracle.values(out), oracle.values(whole), atol=0.2 if compute else 0.02)
    np.testing.assert_array_equal(attend(*operands, **options, compute=compute), out)


@pytest.mark.parametrize("size", [64, 96, 256])
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_the_flash_kernel_decodes_every_format(rng, attend, format, size):
    key, value = (oracle.random_quantized(rng, format, (1, 150, 2, size)) for _ in range(2))
    operands, scale = (normal(rng, 1, 130, 4, size), key, value), 0.1 / np.sqrt(np.mean(oracle.values(key) ** 2))
    Attention.of(*operands, scale=scale).check(attend(*operands, scale=scale), BFLOAT16)


@pytest.mark.parametrize(
    ("format", "size", "queries", "heads"),
    [("mxfp4", 128, 1, 32), ("mxfp6_e3m2", 64, 3, 32), ("mxint8", 128, 5, 24), (None, 128, 1, 8)],
)
@pytest.mark.parametrize("batch", [1, 33, 70])
def test_splits_of_any_lengths(monkeypatch, rng, attend, format, size, queries, heads, batch):
    monkeypatch.setattr("jax_blockscale.backends.cuda.attention.decode._in_clusters", lambda *_: None)
    operands = qkv(rng, batch, queries, 1500, heads, 8, size, format=format)
    assert jbs.explain(attend, *operands)[0].config["splits"]
    check_any_lengths(rng, attend, operands)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("format", "size", "queries"), [(None, 128, 1), ("mxfp4", 128, 2), ("mxfp8", 64, 3)])
@pytest.mark.parametrize(("batch", "cluster"), [(1, 8), (3, 4), (16, 2)])
def test_clusters_of_any_lengths(rng, format, size, queries, batch, cluster):
    operands = qkv(rng, batch, queries, 1500, 32, 8, size, format=format)
    assert jbs.explain(jbs.dot_product_attention, *operands)[0].config["cluster"] == cluster
    check_any_lengths(rng, jbs.dot_product_attention, operands)


def check_any_lengths(rng, attend, operands):
    batch, _, heads, _ = operands[0].shape
    uneven, one_long = rng.integers(-200, 1700, batch).clip(0), np.where(np.arange(batch) == batch // 2, 1500, 0)
    for lengths in np.full(batch, 1500), uneven, one_long, 0 * one_long:
        out = attend(*operands, key_value_seq_lengths=lengths)
        check_heads(out, operands, [0, heads - 2, heads - 1], BFLOAT16, key_value_seq_lengths=lengths)
        np.testing.assert_array_equal(attend(*operands, key_value_seq_lengths=lengths), out)


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.large
def test_pages_past_four_gigabytes(rng, backend, queries):
    pages, (query, key, value) = 35_000, qkv(rng, 1, queries, 256, 8, 8, 128)
    cache = jbs.KVCache.create(1, 256, 8, 128, None, page_size=64, num_pages=pages)
    cache = cache.replace(page_table=[[pages - 1, 0, pages - 2, 20_000]])
    out = jax.jit(jbs.KVCache.append, donate_argnums=0)(cache, key, value).attend(query, implementation=backend)
    Attention.of(query, key, value, mask=np.tri(queries, 256, 256 - queries, bool)).check(out, BFLOAT16)


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("queries", [3, 150])
@pytest.mark.parametrize(
    ("size", "dtype", "format"),
    [
        (64, jnp.float32, None),
        (96, jnp.float32, None),
        (128, jnp.float32, None),
        (256, jnp.float32, None),
        (128, jnp.float16, "mxfp4"),
        (128, jnp.float32, "nvfp4"),
        (64, jnp.float32, "mxfp6_e2m3"),
        (128, jnp.float32, "fp8_row"),
        (256, jnp.float32, "fp8_1x128"),
    ],
)
def test_operands_in_several_terms(rng, attend, size, dtype, format, queries, precision):
    operands, options = qkv(rng, 2, queries, 1300, 4, 2, size, dtype, format), {"key_value_seq_lengths": [1300, 77]}
    out = attend(*operands, **options, precision=precision)
    Attention.of(*operands, **options).check(out, EXACT if precision else TWO_TERMS)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.usefixtures("largest_tiles")
def test_only_the_flagged_tiles_of_queries_are_recomputed(rng, attend, size):
    """There is more work than SMs. One head's mean takes in large late keys, and another has a large last value."""
    query, key, value = qkv(rng, 2, 2100, 2100, 12, 6, size)
    clean = attend(query, key, value, is_causal=True, compute="fp8")
    key, value = key.at[0, 2060:, 1].multiply(1000), value.at[1, -1, 5].multiply(1e5)
    out, in_16_bits = (attend(query, key, value, is_causal=True, compute=compute) for compute in ("fp8", None))
    is_recomputed = np.zeros((2, 2100, 12, 1), bool)
    is_recomputed[0, :, 2:4] = is_recomputed[1, 2048:, 10:] = True
    is_certain = np.arange(2100) // 128 != 15  # a 16-bit tile of 192 queries reaches into this one
    np.testing.assert_array_equal(out[:, is_certain], np.where(is_recomputed, in_16_bits, clean)[:, is_certain])
