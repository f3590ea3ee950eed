"""Sizes at and past what int32 counts, and the other stated limits: planned or refused from shapes alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler

NEAR, PAST = 2**31 - 8192, 2**31 + 128
GPUS = [pytest.param(name, marks=pytest.mark.nvrtc) for name in ("sm90", "sm80")]


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    """Sizes are not compiled in."""
    monkeypatch.setattr(compiler, "cubin", lambda source, architecture: b"")


def plain(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return plain(*shape, dtype=jnp.int32)


def weight(*shape):
    return jax.eval_shape(functools.partial(jbs.quantize, format="mxfp4", axis=-2), plain(*shape))


def moe(tokens, experts=2):
    return (
        jbs.moe,
        plain(tokens, 64),
        weight(experts, 64, 64),
        weight(experts, 32, 64),
        integers(tokens, 1),
        plain(tokens, 1),
    )


def attention(batch=1, queries=1, keys=8, heads=1, size=64):
    return jbs.dot_product_attention, plain(batch, queries, heads, size), *[plain(batch, keys, heads, size)] * 2


def append(tokens):
    return lambda x: jbs.KVCache.create(1, 8, 1, 64, "mxfp4", window=4).append(x, x), plain(1, tokens, 1, 64)


# For a size, a function and its arguments.
COUNTED_EVERYWHERE = {
    "rows": lambda size: (jbs.matmul, plain(size, 64), weight(64, 64)),
    "matrices": lambda size: (jbs.matmul, plain(size, 1, 64), weight(size, 64, 64)),
    "ragged rows": lambda size: (jbs.ragged_dot, plain(size, 64), weight(2, 64, 64), integers(2)),
    "groups": lambda size: (
        functools.partial(jbs.ragged_dot, group_offset=1),
        *(plain(8, 64), weight(2, 64, 64), integers(size)),
    ),
    "choices": moe,
}
COUNTED_ON_GPUS = {
    "channels": lambda size: (jbs.matmul, plain(8, 64), weight(64, size)),
    "depth": lambda size: (jbs.matmul, plain(8, size), weight(size, 64)),
    "quantized rows": lambda size: (functools.partial(jbs.quantize, format="mxfp4"), plain(size, 32)),
    "dequantized length": lambda size: (jbs.dequantize, weight(size, 2)),
    "epilogue columns": lambda size: (functools.partial(jbs.apply_epilogue, jnp.tanh), plain(2, size)),
}


def assert_limited(case, target):
    assert target in {report.implementation for report in jbs.explain(*case(NEAR), target=target)}
    with pytest.raises(ValueError, match=r"up to 21474\d{5}\b.*; split"):
        jbs.explain(*case(PAST), target=target)


@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.parametrize("name", COUNTED_EVERYWHERE)
def test_what_every_kernel_counts(name, target):
    assert_limited(COUNTED_EVERYWHERE[name], target)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", COUNTED_ON_GPUS)
def test_what_gpu_kernels_count(name, target):
    assert_limited(COUNTED_ON_GPUS[name], target)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_vmap_counts_towards_the_rows(target):
    mapped = jax.vmap(jbs.ragged_dot, (0, None, None))
    with pytest.raises(ValueError, match="rows in all of a ragged_dot's batch, not 4294967296"):
        jbs.explain(mapped, plain(2**29, 8, 64), weight(2, 64, 64), integers(2), target=target)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda: attention(keys=2**30), "up to 1073741823 tokens in a sequence of key"),
        (lambda: attention(queries=PAST), "up to 1073741823 tokens in a sequence of query"),
        (lambda: attention(batch=PAST), "up to 2147483647 sequences"),
        (lambda: append(PAST), "up to 1073741823 tokens in a sequence of key"),
        (lambda: [lambda: jbs.KVCache.create(1, 2**30, 1, 64, None)], "capacity=1073741824 must be from 1 to"),
    ],
)
def test_attention_is_refused_while_tracing(case, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(*case())


@pytest.mark.parametrize("target", GPUS)
def test_attention_on_too_many_heads_says_why_it_takes_the_reference(target):
    for keys, implementation in (2**20, target), (2**20 + 1, "reference"):
        (report,) = jbs.explain(*attention(keys=keys, heads=64), target=target)
        assert report.implementation == implementation
    assert "67108864 heads of all tokens" in report.config["reason"]


@pytest.mark.parametrize("target", GPUS)
def test_the_experts_of_a_gpu(target):
    assert {report.implementation for report in jbs.explain(*moe(8, experts=4096), target=target)} == {target}
    with pytest.raises(ValueError, match="up to 4096 experts"):
        jbs.explain(*moe(8, experts=4097), target=target)


@pytest.mark.parametrize("target", GPUS)
def test_the_largest_split(target):
    operands = plain(8, 4096), weight(4096, 64)
    (report,) = jbs.explain(functools.partial(jbs.matmul, split_k=8), *operands, target=target)
    assert report.config["split_k"] == 8
    with pytest.raises(ValueError, match="split_k=9 is more than the 8"):
        jbs.explain(functools.partial(jbs.matmul, split_k=9), *operands, target=target)


def test_operands_past_the_64th_are_added_after_the_kernel(on_cpu):
    x, w = jnp.ones((1, 32)), jbs.quantize(jnp.ones((32, 2)), "mxfp4", axis=0)
    for count in 64, 65:
        rows = [np.full((1, 2), index, np.float32) for index in range(count)]
        layer = functools.partial(jbs.matmul, epilogue=functools.partial(functools.reduce, jnp.add, rows))
        (report,) = jbs.explain(layer, x, w, target="reference")
        assert report.outside == ("add: a kernel takes at most 64 operands and constants",) * (count - 64)
    assert layer(x, w).tolist() == [[32 + sum(range(65))] * 2]
