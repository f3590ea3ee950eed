"""Tests each way in which a weight may reach its product: it is found, blocked along K, and never expanded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from support.intercepted import assert_packed, blocked_axes, check, parameters

D = 64  # x is [2, 3, D]


def heads(x):
    return x.reshape(2, 3, 4, 16)


def scan(layer, x, stack, **options):
    return lax.scan(lambda x, w: (jnp.tanh(layer(x, w)), None), x, stack, **options)[0]


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), tangents[0] @ primals[1]))


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_vjp.defvjp(lambda x, w: (x @ w, w), lambda w, dy: (dy @ w.T, None))

FIRST, IDS = np.int32(1), np.array([2, 0], np.int32)
# Each case is the weight's shape, the model, the axis to be blocked, and the number of products.
CASES = {
    "matrix": ((D, 40), lambda w, x: x @ w, -2, 1),
    "one column": ((D, 1), lambda w, x: x @ w, -2, 1),
    "transposed": ((40, D), lambda w, x: x @ w.T, -1, 1),
    "on the left": ((40, D), lambda w, x: jax.vmap(jax.vmap(lambda x: w @ x))(x), -1, 1),
    "heads out": ((D, 3, 24), lambda w, x: jnp.einsum("btd,dhs->bhts", x, w), -3, 1),
    "heads first": ((3, D, 24), lambda w, x: jnp.einsum("btd,hds->bths", x, w), -2, 1),
    "heads in": ((4, 16, 40), lambda w, x: jnp.einsum("bths,hsd->btd", heads(x), w), (-3, -2), 1),
    "heads apart": ((4, 40, 16), lambda w, x: jnp.einsum("bths,hds->btd", heads(x), w), (-3, -1), 1),
    "batch first": ((3, D, 8), lambda w, x: jnp.einsum("bed,edf->bef", x, w), -2, 1),
    "batch inside": ((D, 3, 8), lambda w, x: jnp.einsum("bed,def->bef", x, w), -3, 1),
    "split": ((D, 72), lambda w, x: jnp.einsum("btd,dhs->bths", x, w.reshape(D, 3, 24)), -2, 1),
    "merged": ((4, 16, 40), lambda w, x: x @ w.reshape(D, 40), (-3, -2), 1),
    "permuted": ((D, 48), lambda w, x: x @ w.reshape(D, 2, 24).mT.reshape(D, 48), -2, 1),
    "flat": ((D * 40,), lambda w, x: x @ w.reshape(D, 40), -1, 1),
    "flat experts": ((3 * D, 8), lambda w, x: jnp.einsum("bed,edf->bef", x, w.reshape(3, D, 8)), -2, 1),
    "marked": ((D, 8), lambda w, x: x @ lax.optimization_barrier(checkpoint_name(lax.stop_gradient(w), "w")), -2, 1),
    "copied": ((D, 8), lambda w, x: x @ jax.device_put(jnp.copy(w)), -2, 1),
    "indexed": ((2, D, 40), lambda w, x: x @ w[0] + x @ w[1], -2, 2),
    "indexed inside": ((D, 2, 40), lambda w, x: x @ w[:, 0] * (x @ w[:, 1]), -3, 2),
    "unstacked": ((2, D, 40), lambda w, x: sum(x @ each for each in jnp.unstack(w)), -2, 2),
    "columns": ((D, 192), lambda w, x: [x @ each for each in jnp.split(w, [128], axis=1)], -2, 2),
    "halves of K": ((2 * D, 8), lambda w, x: x @ w[:D] + x @ w[D:], -2, 2),
    "traced index": ((3, D, 40), lambda w, x: x @ w[jnp.argmax(x[0, 0, :3])], -2, 1),
    "chosen experts": ((3, D, 8), lambda w, x: jnp.einsum("btd,bdf->btf", x, w[IDS]), -2, 1),
    "taken experts": ((3, D, 8), lambda w, x: jnp.einsum("btd,bdf->btf", x, jnp.take(w, IDS + 1, axis=0)), -2, 1),
    "scan": ((3, D, D), functools.partial(lambda w, x: scan(jnp.matmul, x, w, reverse=True, unroll=2)), -2, 1),
    "scan of one": ((1, D, D), lambda w, x: scan(jnp.matmul, x, w), -2, 1),
    "scan of heads": ((2, 4, 16, D), lambda w, x: scan(lambda x, w: jnp.tensordot(heads(x), w), x, w), (-3, -2), 1),
    "scan inside": ((D, 3, D), lambda w, x: scan(jnp.matmul, x, w.swapaxes(0, 1)), -3, 1),
    "scan of flat": ((2, D * D), lambda w, x: scan(lambda x, w: x @ w.reshape(D, D), x, w), -1, 1),
    "scan of scans": ((2, 3, D, D), lambda w, x: scan(functools.partial(scan, jnp.matmul), x, w), -2, 1),
    "scan of pairs": ((4, D, D), lambda w, x: scan(lambda x, w: x @ w[0] @ w[1], x, w.reshape(2, 2, D, D)), -2, 2),
    "scan's constant": ((D, 8), lambda w, x: lax.map(lambda x: x @ w, x), -2, 1),
    "scan's carry": (
        (D, D),
        lambda w, x: lax.scan(lambda c, _: ((c[0] @ c[1], c[1]), None), (x, w), length=2)[0][0],
        -2,
        1,
    ),
    "fori_loop": ((3, D, D), lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x), -2, 1),
    "while": ((D, D), lambda w, x: lax.while_loop(lambda x: (x @ w).var() > 0.1, lambda x: x @ w / 2, x), -2, 2),
    "cond": ((D, D), lambda w, x: lax.cond(x.sum() != 0, lambda: x @ w, lambda: x), -2, 1),
    "switch": ((2, D, 8), lambda w, x: lax.switch(FIRST, [lambda w: x @ w[0], lambda w: x @ w[1]], w), -2, 2),
    "platform": ((D, D), lambda w, x: lax.platform_dependent(tpu=lambda: x, default=lambda: x @ w), -2, 1),
    "small jit": ((D, 8), lambda w, x: jax.jit(jnp.matmul)(x, jax.jit(lambda w: w.T.T)(w)), -2, 1),
    "large jit": ((D, D), lambda w, x: jax.jit(lambda w, x: x @ w @ w)(w, x), -2, 2),
    "remat": ((D, 8), jax.checkpoint(lambda w, x: x @ w), -2, 1),
    "custom_jvp": ((D, 8), lambda w, x: with_jvp(x, w), -2, 1),
    "custom_vjp": ((D, 8), lambda w, x: with_vjp(x, w), -2, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_weight_stays_packed(rng, name):
    shape, model, axis, products = CASES[name]
    params, x = parameters(rng, w=shape), rng.standard_normal((2, 3, D)).astype(np.float32)
    packed, reports = check(lambda params, x: model(params["w"], x), params, x)
    assert (packed["w"].shape, blocked_axes(packed)) == (shape, {"w": axis})
    assert_packed(reports, *["matmul"] * products)


@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_dot(rng, transposed):
    def model(params, x, sizes):
        return lax.ragged_dot(x, params["w"].mT if transposed else params["w"], sizes)

    params, x = parameters(rng, w=(3, 40, D) if transposed else (3, D, 40)), parameters(rng, x=(7, D))["x"]
    packed, reports = check(model, params, x, np.array([2, 0, 3], np.int32))
    assert blocked_axes(packed) == {"w": -1 if transposed else -2}
    assert_packed(reports, "ragged_dot")


TOKENS = np.array([[0, 69, -1], [70, -71, 5]], np.int32)
LOOKUPS = {
    "index": lambda table, tokens: table[tokens],
    "take": lambda table, tokens: jnp.take(table, tokens, axis=0),
    "fill": lambda table, tokens: table.at[tokens].get(mode="fill", fill_value=2),
    "columns": lambda table, tokens: jnp.take(table.T, tokens, axis=1, mode="clip").T,
    "one": lambda table, tokens: table[tokens[0, 1]],
    "mapped": lambda table, tokens: jax.vmap(lambda token: table[token])(tokens.ravel()),
    "heads": lambda table, tokens: table.reshape(70, 4, 16)[tokens].reshape(-1, D),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_tied_table_is_looked_up_packed(rng, name):
    def model(params, tokens):
        rows = LOOKUPS[name](params["table"], tokens)
        return rows, jnp.nan_to_num(rows).reshape(-1, D) @ params["table"].T

    _, reports = check(model, parameters(rng, table=(70, D)), TOKENS, format=lambda path, weight: "mxfp4")
    assert_packed(reports, "take", "matmul")
