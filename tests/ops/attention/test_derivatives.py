"""Checks attention's tangent and backward primitives under further transformations, against plain JAX in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import abstract, host_normal
from support.oracles import attention_gradient_oracle
from support.oracles.attention_oracle import EXACT, TWO_TERMS, Attention, every_option, qkv

slow = pytest.mark.slow
ours = functools.partial(jbs.dot_product_attention, is_causal=True, precision="highest")


def plain(query, key, value, bias):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(query, key, value, bias, is_causal=True)


def loss_of(attend):
    return lambda operands: jnp.sin(attend(*operands)).sum()


def stacked(x):
    return jnp.stack([x, -x, x / 2])


def forward_over_reverse(attend, x):
    return jax.jvp(jax.grad(loss_of(attend)), (x,), (x,))


def reverse_over_reverse(attend, x):
    return jax.grad(lambda x: sum((each**2).sum() for each in jax.grad(loss_of(attend))(x)))(x)


def reverse_over_forward(attend, x):
    return jax.grad(lambda x: jax.jvp(loss_of(attend), (x,), (x,))[1])(x)


def transposed_twice(attend, x):
    out, pull_back = jax.vjp(attend, *x)
    return jax.linear_transpose(pull_back, out)(x)


def many_tangents(attend, x):
    return jax.vmap(lambda key: jax.jvp(attend, x, (x[0], key, *x[2:]))[1])(stacked(x[1]))


def many_cotangents(attend, x):
    return jax.vmap(jax.vjp(attend, *x)[1])(stacked(x[0]))


def gradient_of_vmap(attend, x):
    return jax.grad(loss_of(jax.vmap(attend, (0, None, None, None))))((stacked(x[0]), *x[1:]))


def vmap_of_gradient(attend, x):
    return jax.vmap(lambda key: jax.grad(loss_of(attend))((x[0], key, *x[2:])))(stacked(x[1]))


def rematerialized(attend, x):
    return jax.grad(loss_of(jax.checkpoint(attend)))(x)


@pytest.mark.parametrize(
    "transformation",
    [
        forward_over_reverse,
        gradient_of_vmap,
        *(
            pytest.param(each, marks=slow)
            for each in (
                reverse_over_reverse,
                reverse_over_forward,
                transposed_twice,
                many_tangents,
                many_cotangents,
                vmap_of_gradient,
                rematerialized,
            )
        ),
    ],
)
def test_transformations_of_derivatives(rng, transformation):
    x = tuple(host_normal(rng, *shape) for shape in [(2, 5, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8), (1, 4, 5, 5)])
    got, expected = (jax.jit(functools.partial(transformation, attend))(x) for attend in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, expected)


def test_the_reference_has_the_oracles_gradients(rng):
    options = every_option(rng, 30, 40)
    moving = dict(zip(["query", "key", "value"], qkv(rng, 2, 30, 40, 4, 2, 8, jnp.float32), strict=True))
    moving["sinks"], cotangent = options.pop("sinks").astype(jnp.float32), host_normal(rng, 2, 30, 4, 8)
    gradients = jax.jit(jax.grad(lambda x: (jbs.dot_product_attention(**x, **options) * cotangent).sum()))(moving)
    expected = attention_gradient_oracle.gradients(cotangent, **moving, **options)
    for name, gradient in gradients.items():
        expected[name].check(gradient, TWO_TERMS)


def test_explain_lists_the_gradients_that_are_computed():
    gradient = jax.grad(lambda *x: jbs.dot_product_attention(*x).sum(), (0, 2))
    forward, backward = jbs.explain(gradient, *[abstract(1, 8, 2, 16)] * 3, target="reference")
    assert (forward.op, backward.op, backward.config["gradients"]) == ("attention", "attention_backward", "query,value")


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        pytest.param({"local_window_size": (100, 30), "bias": np.linspace(-1, 1, 1100)}, marks=slow),
        pytest.param({"segment_ids": np.arange(1100)[None] // 400, "query_seq_lengths": [800]}, marks=slow),
    ],
    ids=["causal", "window", "segments"],
)
def test_blocks_of_queries_that_skip_keys(rng, options):
    *operands, cotangent = (host_normal(rng, 1, 1100, heads, 8) for heads in (2, 1, 1, 2))
    attend = functools.partial(jbs.dot_product_attention, **options, implementation="reference")
    out, gradients = jax.jit(lambda *x: (attend(*x), jax.vjp(attend, *x)[1](cotangent)))(*operands)
    Attention.of(*operands, **options).check(out, EXACT)
    expected = attention_gradient_oracle.gradients(cotangent, *operands, **options)
    for name, gradient in zip(["query", "key", "value"], gradients, strict=True):
        expected[name].check(gradient, TWO_TERMS)


@pytest.mark.usefixtures("on_cpu")
def test_a_window_spares_the_gradient_most_of_its_work():
    def flops(**options):
        gradient = jax.grad(lambda x: jbs.dot_product_attention(x, x, x, **options, implementation="reference").sum())
        return jax.jit(gradient).lower(abstract(1, 8192, 1, 64)).cost_analysis()["flops"]

    assert flops(local_window_size=128) < flops() / 8
