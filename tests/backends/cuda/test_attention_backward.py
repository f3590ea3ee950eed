"""Checks that attention's backward kernels compile, what they refuse and, on a GPU, their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from jax_blockscale.backends import registry
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from support.gpu import cards
from support.gpu.kernel_variants import build
from support.marks import on
from support.operands import abstract, normal
from support.oracles import attention_gradient_oracle
from support.oracles.attention_oracle import BFLOAT16, FLOAT16, every_option, qkv

slow, thorough = pytest.mark.slow, pytest.mark.thorough
QKV = ("query", "key", "value")
SAMPLE = {("RTX 3090", 256): (), ("A100", 128): slow}  # the tiers of the `sm80` builds that are not thorough
KNOWN_SPILLS = {("A100", 128): 4, ("B200", 64): 8, ("B200", 128): 40, ("RTX 5090", 64): 4}  # in bytes


@pytest.fixture(params=[on("sm90"), on("sm80")])
def attend(request):
    return functools.partial(jbs.dot_product_attention, implementation=request.param)


def gradients_of(attend, **options):
    """Returns a function from a cotangent and a dict of `attend`'s arguments to their gradients."""
    return lambda cotangent, moving: jax.vjp(lambda arrays: attend(**arrays, **options), moving)[1](cotangent)[0]


def by_name(operands):
    return dict(zip(QKV, operands, strict=True))


def run(attend, cotangent, moving, **options):
    function = jax.jit(gradients_of(attend, **options))
    reports = jbs.explain(function, cotangent, moving)
    assert [x.implementation for x in reports if x.op == "attention_backward"] == [attend.keywords["implementation"]]
    return function(cotangent, moving)


def check(gradients, expected, precision=BFLOAT16):
    for name, gradient in gradients.items():
        expected[name].check(gradient, precision)


def built(target, size, dtype=jnp.bfloat16, format=None, **options):
    """Compiles a gradient's kernels. Returns its back end, and the most bytes that any of them spills."""
    query, key = abstract(2, 8192, 16, size, dtype=dtype), abstract(2, 8192, 4, size, dtype=dtype, format=format)

    def loss(*operands):
        return jbs.dot_product_attention(*operands, **options).sum()

    (_, report), spilled = build(target, jax.grad(loss, 0 if format else (0, 1, 2)), query, key, key)
    assert report.op == "attention_backward"
    return report.implementation, spilled


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("size", "dtype", "format", "options"),
    [
        (128, jnp.bfloat16, None, {"is_causal": True}),
        pytest.param(64, jnp.bfloat16, None, {"is_causal": True}, marks=slow),
        pytest.param(256, jnp.float16, None, {"logits_soft_cap": 30}, marks=slow),
        pytest.param(128, jnp.bfloat16, "mxfp8", {}, marks=slow),
        pytest.param(96, jnp.bfloat16, None, {"segment_ids": np.zeros(8192, int)}, marks=slow),
    ],
)
def test_no_spills(size, dtype, format, options):
    assert built("sm90", size, dtype, format, **options) == ("sm90", 0)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("card", "size"),
    [
        pytest.param(card, size, marks=SAMPLE.get((card.name, size), thorough), id=f"{card.name}-{size}")
        for card in cards.CARDS
        for size in (64, 128, 256)
    ],
)
def test_sm80_fits_each_card(monkeypatch, card, size):
    """The source asserts that the kernel needs no more shared memory than its plan has."""
    monkeypatch.setattr("jax_blockscale.backends.cuda.backend.local_gpu", lambda: card)
    launched, launch = [], Sm80.launch
    monkeypatch.setattr(Sm80, "launch", lambda self, *kernels: launched.extend(kernels) or launch(self, *kernels))
    implementation, spilled = built("sm80", size, is_causal=True)
    assert implementation == "sm80"
    assert spilled <= KNOWN_SPILLS.get((card.name, size), 0)
    assert max(kernel.shared_bytes for kernel in launched) <= card.shared_bytes


@pytest.mark.nvrtc
@pytest.mark.parametrize(("batch", "tokens", "splits"), [(1, 256, 4), (1, 2048, 2), (1, 4096, 1), (2, 8192, 1)])
def test_a_gqa_group_is_split_only_where_sms_would_idle(monkeypatch, batch, tokens, splits):
    monkeypatch.setattr("jax_blockscale.backends.cuda.compiler.cubin", lambda *_: b"")
    monkeypatch.setattr("jax_blockscale.backends.cuda.backend.local_gpu", lambda: None)
    gradient = jax.grad(lambda query, kv: jbs.dot_product_attention(query, kv, kv, is_causal=True).sum(), (0, 1))
    _, report = jbs.explain(gradient, *(abstract(batch, tokens, n, 128) for n in (32, 8)), target="sm90")
    assert report.config["splits"] == splits


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "dtype", "options", "reason"),
    [
        ("sm90", jnp.float32, {}, "would round these operands"),
        ("sm90", jnp.bfloat16, {"bias": np.zeros((8, 8))}, "no bias"),
        ("sm80", jnp.float32, {}, "would round these operands"),
    ],
)
def test_explain_says_why_the_reference_runs(monkeypatch, target, dtype, options, reason):
    monkeypatch.setattr("jax_blockscale.backends.cuda.compiler.cubin", lambda *_: b"")
    gradient = jax.grad(lambda x: jbs.dot_product_attention(x, x, x, **options, implementation=target).sum())
    _, report = jbs.explain(gradient, abstract(1, 8, 1, 64, dtype=dtype), target=target)
    assert (report.op, report.implementation) == ("attention_backward", "reference")
    assert reason in report.config["reason"]


@pytest.mark.nvrtc
def test_the_kernel_lowers_inside_shard_map(monkeypatch):
    """There the operands' types have varying axes, which `explain` leaves out and a kernel's results lack."""
    monkeypatch.setattr("jax_blockscale.backends.cuda.compiler.cubin", lambda *_: b"")
    monkeypatch.setattr(registry, "choose", lambda *_: (registry.BACKENDS["sm90"], None))
    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:2], ["heads"]), P(None, None, "heads")

    def attend(x):
        return jbs.dot_product_attention(x, x, x, sinks=x[0, 0, :, 0], segment_ids=np.zeros(8, int), compute="fp8")

    gradient = jax.jit(jax.grad(lambda x: jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)(x).sum()))
    assert "jbs_flash_backward" in gradient.trace(abstract(2, 8, 4, 64)).lower(lowering_platforms=("cuda",)).as_text()


def packed(*lengths):
    """Returns the ids of segments of these lengths, of which the last is padding, with the lowest id."""
    return np.repeat([*range(1, len(lengths)), 0], lengths)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"query_seq_lengths": [1100, 700], "key_value_seq_lengths": [1077, 500]},
        {"local_window_size": (300, 40)},
        {"is_causal": True, "segment_ids": np.stack([packed(300, 5, 600, 195), packed(128, 700, 200, 72)])},
    ],
    ids=["causal", "lengths", "window", "segments"],
)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_ctas_that_take_many_tiles_of_keys(rng, attend, size, options):
    """There is more work than SMs, in two sections. Each run must give the same bits."""
    moving, cotangent = by_name(qkv(rng, 2, 1100, 1100, 34, 17, size)), normal(rng, 2, 1100, 34, size)
    function = jax.jit(gradients_of(attend, **options))
    gradients = function(cotangent, moving)
    for kv_head in 0, 16:

        def own(x, kv_head=kv_head):
            return np.split(np.asarray(x), 17, axis=2)[kv_head]

        expected = attention_gradient_oracle.gradients(own(cotangent), **jax.tree.map(own, moving), **options)
        check(jax.tree.map(own, gradients), expected)
    for _ in range(20):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, function(cotangent, moving), gradients))


@pytest.mark.parametrize("splits", [1, 2, 3, 6])
def test_splits_of_a_gqa_group(monkeypatch, rng, attend, splits):
    monkeypatch.setattr("jax_blockscale.backends.cuda.attention.backward._choose_splits", lambda *_: splits)
    jax.clear_caches()
    moving, cotangent = by_name(qkv(rng, 2, 500, 500, 12, 2, 128)), normal(rng, 2, 500, 12, 128)
    options = {"is_causal": True, "key_value_seq_lengths": [500, 200]}
    check(
        run(attend, cotangent, moving, **options), attention_gradient_oracle.gradients(cotangent, **moving, **options)
    )


@pytest.mark.parametrize(
    ("size", "dtype", "precision"),
    [
        (40, jnp.bfloat16, BFLOAT16),
        (128, jnp.bfloat16, BFLOAT16),
        (200, jnp.bfloat16, BFLOAT16),
        (96, jnp.float16, FLOAT16),
    ],
)
def test_every_option_but_a_bias(rng, attend, size, dtype, precision):
    options = every_option(rng, 333, 270) | {"bias": None}
    moving = by_name(qkv(rng, 2, 333, 270, 4, 2, size, dtype)) | {"sinks": options.pop("sinks").astype(jnp.float32)}
    cotangent = normal(rng, 2, 333, 4, size, dtype=dtype)
    expected = attention_gradient_oracle.gradients(cotangent, **moving, **options)
    check(run(attend, cotangent, moving, **options), expected, precision)


@pytest.mark.parametrize(
    ("queries", "keys", "window"), [(1, 700, None), (700, 1, None), (600, 130, (20, -3)), (130, 600, (-200, 300))]
)
def test_queries_and_keys_that_meet_nothing(rng, attend, queries, keys, window):
    moving, cotangent = by_name(qkv(rng, 2, queries, keys, 3, 1, 64)), normal(rng, 2, queries, 3, 64)
    options = {"local_window_size": window, "key_value_seq_lengths": [keys, 0], "sinks": np.zeros(3, np.float32)}
    expected = attention_gradient_oracle.gradients(cotangent, **moving, **options)
    check(run(attend, cotangent, moving, **options), expected)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("sharpness", [1, 4])
def test_at_most_twice_the_error_of_plain_bfloat16(rng, attend, size, sharpness):
    moving, cotangent = by_name(qkv(rng, 1, 1024, 1024, 4, 2, size)), normal(rng, 1, 1024, 4, size)
    moving["query"] *= sharpness
    ours = run(attend, cotangent, moving, is_causal=True)
    plain = jax.jit(gradients_of(jax.nn.dot_product_attention, is_causal=True))(cotangent, moving)
    expected = attention_gradient_oracle.gradients(cotangent, **moving, is_causal=True)
    for name in QKV:
        assert expected[name].relative_error(ours[name]) <= 2 * expected[name].relative_error(plain[name]), name


@pytest.mark.parametrize(("format", "size"), [("mxfp4", 64), ("mxfp8", 128), ("mxfp6_e2m3", 256)])
def test_quantized_keys_and_values(rng, attend, format, size):
    (query, key, value), cotangent = qkv(rng, 2, 300, 300, 4, 2, size, format=format), normal(rng, 2, 300, 4, size)
    options = {"key": key, "value": value, "is_causal": True}
    expected = attention_gradient_oracle.gradients(cotangent, query, **options)
    check(run(attend, cotangent, {"query": query}, **options), expected)


@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (64, 128)])
def test_values_of_their_own_size(rng, attend, size, value_size):
    moving = by_name(normal(rng, 2, 300, *shape) for shape in [(4, size), (2, size), (2, value_size)])
    cotangent = normal(rng, 2, 300, 4, value_size)
    expected = attention_gradient_oracle.gradients(cotangent, **moving, is_causal=True)
    check(run(attend, cotangent, moving, is_causal=True), expected)


def test_fp8_has_the_gradients_of_bfloat16(rng, attend):
    moving, cotangent = by_name(qkv(rng, 1, 300, 300, 4, 2, 128)), normal(rng, 1, 300, 4, 128)
    fp8, plain = (run(attend, cotangent, moving, is_causal=True, compute=compute) for compute in ("fp8", None))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, fp8, plain))


def test_float32_operands_at_bfloat16_precision(rng, attend):
    *operands, cotangent = (
        x.astype(jnp.float32) for x in (*qkv(rng, 1, 300, 300, 4, 2, 64), normal(rng, 1, 300, 4, 64))
    )
    gradients = run(attend, cotangent, by_name(operands), precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
    check(gradients, attention_gradient_oracle.gradients(cotangent, *operands))


def test_vmap_over_queries_that_share_their_keys(rng, attend):
    _, key, value = qkv(rng, 2, 1, 200, 4, 2, 64)
    queries, cotangents = (normal(rng, 3, 2, 150, 4, 64) for _ in range(2))
    sinks = normal(rng, 4, dtype=jnp.float32)

    def of_one(cotangent, query):
        alone = gradients_of(attend, key=key, value=value, sinks=sinks)(cotangent, {"query": query})
        return alone, gradients_of(attend)(cotangent, by_name((query, key, value)) | {"sinks": sinks})

    results = jax.jit(jax.vmap(of_one))(cotangents, queries)
    for i in range(3):
        expected = attention_gradient_oracle.gradients(cotangents[i], queries[i], key, value, sinks=sinks)
        for gradients in results:
            check({name: x[i] for name, x in gradients.items()}, expected)
