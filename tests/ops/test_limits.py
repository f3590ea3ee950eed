"""Checks that sizes near the range of int32, and the other stated limits, are planned or refused from shapes alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from support.operands import abstract, abstract_weight

NEAR, PAST = 2**31 - 8192, 2**31 + 128
GPUS = [pytest.param(name, marks=pytest.mark.nvrtc) for name in ("sm90", "sm80")]


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    """Skips NVRTC, which would check nothing here, since sizes are not compiled into the kernels."""
    monkeypatch.setattr(compiler, "cubin", lambda source, architecture: b"")


def integers(*shape):
    return abstract(*shape, dtype=jnp.int32)


def moe(tokens, experts=2):
    return (
        jbs.moe,
        abstract(tokens, 64),
        abstract_weight("mxfp4", experts, 64, 64),
        abstract_weight("mxfp4", experts, 32, 64),
        integers(tokens, 1),
        abstract(tokens, 1),
    )


def attention(batch=1, queries=1, keys=8, heads=1, head_dim=64):
    return (
        jbs.dot_product_attention,
        abstract(batch, queries, heads, head_dim),
        *[abstract(batch, keys, heads, head_dim)] * 2,
    )


def append(tokens):
    return lambda x: jbs.KVCache.create(1, 8, 1, 64, "mxfp4", window=4).append(x, x), abstract(1, tokens, 1, 64)


def step(tokens=1, num_pages=8, pages=1):
    pool, x = jax.eval_shape(lambda: jbs.KVPool.create(num_pages, 16, 2, 64, None)), abstract(tokens, 2, 64)
    return jbs.ragged_paged_attention, x, x, x, pool, integers(1), integers(1, pages), integers(2)


# Each case takes a size, and returns a function and its arguments.
COUNTED_EVERYWHERE = {
    "M": lambda size: (jbs.matmul, abstract(size, 64), abstract_weight("mxfp4", 64, 64)),
    "matrices": lambda size: (jbs.matmul, abstract(size, 1, 64), abstract_weight("mxfp4", size, 64, 64)),
    "ragged M": lambda size: (jbs.ragged_dot, abstract(size, 64), abstract_weight("mxfp4", 2, 64, 64), integers(2)),
    "groups": lambda size: (
        functools.partial(jbs.ragged_dot, group_offset=1),
        *(abstract(8, 64), abstract_weight("mxfp4", 2, 64, 64), integers(size)),
    ),
    "choices": moe,
}
COUNTED_ON_GPUS = {
    "N": lambda size: (jbs.matmul, abstract(8, 64), abstract_weight("mxfp4", 64, size)),
    "K": lambda size: (jbs.matmul, abstract(8, size), abstract_weight("mxfp4", size, 64)),
    "quantized rows": lambda size: (functools.partial(jbs.quantize, format="mxfp4"), abstract(size, 32)),
    "dequantized length": lambda size: (jbs.dequantize, abstract_weight("mxfp4", size, 2)),
    "epilogue columns": lambda size: (functools.partial(jbs.apply_epilogue, jnp.tanh), abstract(2, size)),
}


def assert_limited(case, target):
    """Asserts that `target` plans the case just under 2^31, and refuses it just over."""
    assert target in {report.implementation for report in jbs.explain(*case(NEAR), target=target)}
    with pytest.raises(ValueError, match=r"up to 21474\d{5}\b.*; split"):
        jbs.explain(*case(PAST), target=target)


@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.parametrize("name", COUNTED_EVERYWHERE)
def test_sizes_that_every_kernel_counts_in_int32(name, target):
    assert_limited(COUNTED_EVERYWHERE[name], target)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", COUNTED_ON_GPUS)
def test_sizes_that_gpu_kernels_count_in_int32(name, target):
    assert_limited(COUNTED_ON_GPUS[name], target)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_vmap_counts_towards_the_rows(target):
    mapped = jax.vmap(jbs.ragged_dot, (0, None, None))
    with pytest.raises(ValueError, match="rows in all of a ragged_dot's batch, not 4294967296"):
        jbs.explain(mapped, abstract(2**29, 8, 64), abstract_weight("mxfp4", 2, 64, 64), integers(2), target=target)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda: attention(keys=2**30), "up to 1073741823 tokens in a sequence of key"),
        (lambda: attention(queries=PAST), "up to 1073741823 tokens in a sequence of query"),
        (lambda: attention(batch=PAST), "up to 2147483647 sequences"),
        (lambda: append(PAST), "up to 1073741823 tokens in a sequence of key"),
        (lambda: [lambda: jbs.KVCache.create(1, 2**30, 1, 64, None)], "capacity=1073741824 must be from 1 to"),
        (lambda: step(tokens=2**30), "up to 1073741823 tokens in a step"),
        (lambda: step(num_pages=2**26), "up to 2147483647 heads of tokens in a pool"),
        (lambda: step(pages=2**26), "up to 1073741823 slots in a row of page_indices"),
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
def test_the_most_experts_on_a_gpu(target):
    assert {report.implementation for report in jbs.explain(*moe(8, experts=4096), target=target)} == {target}
    with pytest.raises(ValueError, match="up to 4096 experts"):
        jbs.explain(*moe(8, experts=4097), target=target)


@pytest.mark.parametrize("target", GPUS)
def test_the_largest_split_k(target):
    operands = abstract(8, 4096), abstract_weight("mxfp4", 4096, 64)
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
