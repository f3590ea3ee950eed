"""Checks which gradients an infinity or a NaN reaches, and that all others are exactly as without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.marks import on
from support.oracles import attention_gradient_oracle, oracle
from support.oracles.attention_oracle import Attention, precision

slow, thorough = pytest.mark.slow, pytest.mark.thorough
TOKENS = 200
HEADS = {"query": 4, "key": 2, "value": 2, "cotangent": 4}
SEGMENTS = np.repeat([1, 2, 3, 0], [70, 1, 99, 30])[None]
SINKS = np.linspace(-1, 1, 4, dtype=np.float32)
OPTIONS = {
    "causal": {"is_causal": True},
    "segments": {"is_causal": True, "segment_ids": SEGMENTS, "sinks": SINKS},
    "capped window": {"local_window_size": (20, 5), "logits_soft_cap": 3.0},
    "lengths": {"query_seq_lengths": [150], "key_value_seq_lengths": [60], "sinks": SINKS},
    "mask": {"mask": (SEGMENTS.T == SEGMENTS) & (SEGMENTS > 0)},
    "bias": {"bias": np.where(SEGMENTS.T == SEGMENTS, 0, -np.inf).astype(np.float32)},
}
CASES = [
    on("reference", "segments", 8, jnp.bfloat16),
    on("reference", "capped window", 8, jnp.bfloat16, marks=[slow]),
    on("reference", "bias", 8, jnp.bfloat16, marks=[slow]),
    *(on("reference", name, 8, jnp.float16, marks=[thorough]) for name in ("causal", "lengths", "mask")),
    *(
        on(backend, *case)
        for backend in ("sm90", "sm80")
        for case in [
            *(("segments", size, jnp.bfloat16) for size in (64, 128, 256)),
            ("causal", 128, jnp.float16),
            ("capped window", 64, jnp.float16),
            ("lengths", 256, jnp.bfloat16),
            ("mask", 128, jnp.bfloat16),
        ]
    ),
]


@pytest.mark.parametrize(("backend", "name", "size", "dtype"), CASES)
def test_only_what_is_visible_reaches_a_gradient(rng, backend, name, size, dtype):
    """Token 70 is alone in its segment, so with one of the infinities, its query gives its only key no weight."""
    options = dict(OPTIONS[name])
    sinks = {"sinks": options.pop("sinks")} if "sinks" in options else {}
    clean = {name: rng.normal(size=(1, TOKENS, heads, size)).astype(dtype) for name, heads in HEADS.items()}
    attend = functools.partial(jbs.dot_product_attention, **options, implementation=backend)

    @jax.jit
    def run(cotangent, **operands):
        out, pull_back = jax.vjp(lambda moving: attend(**moving), operands | sinks)
        return pull_back(cotangent)[0] | {"out": out}

    unspoilt = jax.tree.map(np.asarray, run(**clean))
    exact = attention_gradient_oracle.gradients(**clean, **options, **sinks)
    for operand in "query", "key", "value", *sinks:
        exact[operand].check(unspoilt[operand], precision(backend, dtype) if backend != "reference" else 2.0**-10)
    sees = Attention.of(clean["query"], clean["key"], clean["value"], **options).weights[0, 0] > 0

    for operand, token, poison in ((x, t, p) for x in HEADS for t in (70, 100, 190) for p in (np.nan, np.inf, -np.inf)):
        spoilt = clean[operand].copy()
        spoilt[0, token, 0, 3] = poison
        got, case = jax.tree.map(np.asarray, run(**clean | {operand: spoilt})), f"{poison} in {operand} {token}"

        # These are the queries that must be reached, and those that may be, as the forward pass has reached them.
        must, is_kv = np.zeros((TOKENS, 4), bool), operand in ("key", "value")
        must[:, : 1 + is_kv] = (sees[:, token] if is_kv else (np.arange(TOKENS) == token) & sees[token].any())[:, None]
        may = must | (_is_non_finite(got["out"]) if operand == "value" and backend != "reference" else False)
        must_keys, may_keys = (sees.T @ x.reshape(TOKENS, 2, 2).any(axis=-1) for x in (must, may))

        assert _is_non_finite(got["query"])[must].all(), case
        assert _is_non_finite(got["key"])[must_keys].all() or operand == "key", case
        assert _is_non_finite(got["value"])[must_keys].all() or is_kv, case
        for each, is_reached in ("query", may), ("key", may_keys), ("value", may_keys):
            np.testing.assert_array_equal(*(oracle.values(x[each])[0, ~is_reached] for x in (got, unspoilt)), case)
        if operand == "key" and must.any():
            assert all(_is_non_finite(got[each])[token, 0] for each in ("key", "value")), case
        if sinks:
            np.testing.assert_array_equal(*(x["sinks"][~may.any(axis=0)] for x in (got, unspoilt)), case)


@pytest.mark.parametrize("backend", [on("reference", marks=[slow]), on("sm90"), on("sm80")])
def test_a_hidden_value_may_overflow_its_product_with_a_cotangent(rng, backend):
    query, key, value, cotangent = (rng.normal(size=(1, TOKENS, n, 64)).astype(jnp.bfloat16) for n in HEADS.values())
    attend = functools.partial(jbs.dot_product_attention, key=key, is_causal=True, implementation=backend)
    gradient = jax.jit(lambda value: jax.vjp(functools.partial(attend, value=value), query)[1](cotangent)[0][:, :100])
    huge = value.copy()
    huge[:, 100] = jnp.finfo(value.dtype).max
    expected = oracle.values(gradient(value))
    assert np.isfinite(expected).all()
    assert expected.any()
    np.testing.assert_array_equal(oracle.values(gradient(huge)), expected)


def _is_non_finite(x):
    """Returns whether each head of each token of the one sequence has an infinity or a NaN."""
    return ~np.isfinite(oracle.values(x)[0]).all(axis=-1)
