"""Checks the NVIDIA flash kernels on values of their own size, and on each way in which they read a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda.backend import CudaBackend
from support.cases import marked, pairwise
from support.gpu.kernel_variants import build
from support.marks import on
from support.operands import abstract, normal
from support.oracles.attention_oracle import BFLOAT16, EIGHT_BITS, EXACT, Attention, every_option, precision
from support.serving import Served

BACKENDS = [on("sm90"), on("sm80")]
HEADS, KV_HEADS = 16, 2
CACHES = [
    ("sm90", None, 128, 128, 64),
    ("sm90", "nvfp4", 128, 128, 64),
    ("sm90", None, 192, 128, None),
    ("sm90", None, 192, 128, 16),
    ("sm90", None, 192, 128, 5),
    ("sm90", "mxfp8", 192, 128, 64),
    ("sm90", "mxfp8", 128, 128, 16),
    ("sm90", None, 256, 256, 8),
    ("sm80", None, 192, 128, 64),
    ("sm80", "mxfp4", 192, 128, 64),
]


def abstract_cache(batch, capacity, format, size=128, value_size=128, **options):
    return jax.eval_shape(lambda: jbs.KVCache.create(batch, capacity, 8, size, format, value_dim=value_size, **options))


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "format", "size", "value_size", "page_size"), marked(CACHES, slow=CACHES[1:3], thorough=CACHES[3:])
)
def test_no_spills_in_prefill_from_a_cache(target, format, size, value_size, page_size):
    cache = abstract_cache(2, 8192, format, size, value_size, page_size=page_size)
    (report,), spilled = build(target, jbs.KVCache.attend, cache, abstract(2, 4096, 32, size))
    assert (report.config["kernel"], report.config["channels"], spilled) == ("flash", value_size, 0)


@pytest.mark.nvrtc
def test_scratch_follows_the_queries_and_not_the_cache(monkeypatch):
    def scratch_slots(batch, queries, capacity, **options):
        kernels = []

        def launch(_, *given):
            kernels.extend(given)
            return [jnp.zeros(x.shape, x.dtype) for x in given[-1].results]

        monkeypatch.setattr(CudaBackend, "launch", launch)
        cache = abstract_cache(batch, capacity, "mxfp8", page_size=64, **options)
        jbs.explain(jbs.KVCache.attend, cache, abstract(batch, queries, 32, 128), target="sm90")
        return sum(x.size for kernel in kernels[:-1] for x in kernel.results) // (2 * 8 * 128)

    assert scratch_slots(8, 256, 2**16) == 0
    assert scratch_slots(1, 512, 2**20, num_pages=10**5) == 16 * 512
    assert scratch_slots(64, 1024, 2**15) == 2 * 64 * 1024
    assert 8192 < scratch_slots(1, 8192, 8192) < 8192 + 512
    assert 2048 < scratch_slots(1, 1024, 2**16, window=1024) < 2048 + 512


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("size", "value_size", "dtype", "format", "options"),
    [
        (192, 128, jnp.bfloat16, None, {"is_causal": True}),
        (192, 128, jnp.bfloat16, "nvfp4", {}),
        (192, 128, jnp.bfloat16, None, every_option),
        (192, 128, jnp.float32, None, {"is_causal": True}),
        (192, 128, jnp.float32, "mxfp8", {"precision": "highest"}),
        (192, 128, jnp.bfloat16, None, {"is_causal": True, "compute": "fp8"}),
        (160, 72, jnp.float16, None, {"local_window_size": (200, 10)}),
        (136, 96, jnp.bfloat16, "mxfp6", {"is_causal": True}),
        (64, 128, jnp.bfloat16, None, {"compute": "fp8"}),
        (96, 200, jnp.bfloat16, "mxfp4", {"is_causal": True}),
    ],
)
def test_values_of_their_own_size(rng, backend, size, value_size, dtype, format, options):
    key, value = (normal(rng, 2, 700, 2, n, dtype=dtype, format=format) for n in (size, value_size))
    operands = normal(rng, 2, 1100, 4, size, dtype=dtype), key, value
    options = options(rng, 1100, 700) if callable(options) else dict(options)
    attend = functools.partial(jbs.dot_product_attention, **options, implementation=backend)
    assert jbs.explain(attend, *operands)[0].config["kernel"] == "flash"
    is_fp8, is_exact = options.pop("compute", None), options.pop("precision", None)
    bound = EIGHT_BITS if is_fp8 else EXACT if is_exact else precision(backend, dtype)
    Attention.of(*operands, **options).check(attend(*operands), bound)


@pytest.mark.parametrize("backend", BACKENDS)
def test_flagged_tiles_are_recomputed_with_values_of_their_own_size(rng, backend):
    query, key, value = (normal(rng, 1, 600, 2, size) for size in (192, 192, 128))
    value = value.at[0, -1].multiply(1e6)
    out = jbs.dot_product_attention(query, key, value, is_causal=True, compute="fp8", implementation=backend)
    Attention.of(query[:, 512:], key, value, mask=np.tri(88, 600, 512, bool)).check(out[:, 512:], BFLOAT16)


def check_cache(rng, backend, format, sizes, page_size, lengths, query_lengths, capacity, window=None):
    """Attends to a cache that has NaN in every slot that no query sees, and checks two heads of each sequence."""
    batch, queries, tokens = len(lengths), max(query_lengths), max(lengths)
    cache = jbs.KVCache.create(
        batch, capacity, KV_HEADS, sizes[0], format, value_dim=sizes[1], page_size=page_size, window=window
    )
    if page_size:
        cache = cache.replace(page_table=rng.permutation(cache.page_table.size).reshape(batch, -1))
    append = functools.partial(jbs.KVCache.append, implementation="reference")
    cache = append(cache, *(np.full((batch, capacity, KV_HEADS, n), np.nan, jnp.bfloat16) for n in sizes))
    cache = cache.replace(lengths=[0] * batch)

    starts = np.maximum(np.subtract(lengths, query_lengths) - (window or tokens) + 1, 0)
    is_stale = (np.arange(tokens) < starts[:, None])[..., None, None]
    query, kv = normal(rng, batch, queries, HEADS, sizes[0]), [normal(rng, batch, tokens, KV_HEADS, n) for n in sizes]
    cache = append(cache, *(jnp.where(is_stale, np.nan, x) for x in kv), lengths)
    attend = functools.partial(jbs.KVCache.attend, query_lengths=np.array(query_lengths), implementation=backend)
    assert jbs.explain(attend, cache, query)[0].config["kernel"] == "flash"
    out = np.asarray(attend(cache, query))
    assert np.isfinite(out).all()

    scale = "row" if format == "nvfp4" else None
    kv = [jbs.quantize(x, format, tensor_scale=scale, implementation="reference") if format else x for x in kv]
    kv = [np.asarray(jbs.dequantize(x, jnp.float32, implementation="reference") if format else x) for x in kv]
    query, heads = np.asarray(query), [0, HEADS - 1]
    for i, (keys, count) in enumerate(zip(lengths, query_lengths, strict=True)):
        distance = np.arange(keys - count, keys)[:, None] - np.arange(keys)
        mask = (distance >= 0) & (distance < (window or tokens))
        assert not out[i, count:].any()
        if count:
            exact = Attention.of(query[i, None, :count][:, :, heads], *(x[i, None, :keys] for x in kv), mask=mask)
            exact.check(out[i, None, :count][:, :, heads], BFLOAT16)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "page_size", "window", "capacity"),
    [
        ((128, 128), 64, None, 1500),
        ((128, 128), 16, 333, 704),
        ((128, 128), 5, None, 1500),
        ((64, 64), 8, None, 1500),
        ((96, 96), None, 333, 696),
        ((192, 128), 48, None, 1500),
        ((192, 128), None, 333, 701),
        ((256, 256), 256, 333, 720),
    ],
)
def test_plain_pages_and_rings_among_nan(rng, sizes, page_size, window, capacity):
    check_cache(rng, "sm90", None, sizes, page_size, [1421, 1024, 3, 0], [300, 256, 3, 0], capacity, window)


@pytest.mark.gpu
@pytest.mark.hopper
@pairwise(format=["mxfp8", "nvfp4"], sizes=[(64, 64), (128, 128), (192, 128), (256, 256)], window=[None, 333])
def test_sequences_that_are_decoded_once_beside_those_that_are_not(rng, format, sizes, window):
    """With no window, the first sequence just fits its scratch and the second does not. The third has few queries."""
    lengths, query_lengths = [16 * 320 - 128, 16 * 320 - 63, 700, 290, 0], [320, 320, 100, 290, 0]
    check_cache(rng, "sm90", format, sizes, 16, lengths, query_lengths, 704 if window else 5120, window)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_cache_with_values_of_their_own_size_on_sm80(rng, format):
    check_cache(rng, "sm80", format, (192, 128), 16, [1421, 1024, 3, 0], [300, 256, 3, 0], 1500)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("format", "sizes", "window"),
    [("mxfp8", (128, 128), None), ("nvfp4", (192, 128), 200), ("mxfp4", (64, 64), None), (None, (128, 128), 200)],
)
def test_ragged_steps_whose_long_sequences_are_decoded_once(rng, format, sizes, window):
    """A sequence needs 128 new tokens. Without a window, the first one's keys outgrow its scratch in the last step."""
    pool = jbs.KVPool.create(300, 16, 1, sizes[0], format, value_dim=sizes[1])
    served = Served(rng, "sm90", pool, heads=16, tokens=701, sequences=4, capacity=2400, window=window)
    for counts in [701, 0, 0, 0], [333, 1, 127, 240], [690, 11, 0, 0], [129, 130, 5, 300], [128, 0, 257, 1]:
        served.step(counts)
