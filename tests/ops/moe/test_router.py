"""A `Router` chooses each token's experts, for few tokens in the kernel that sorts them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import covering_cases
from support.marks import on
from support.operands import normal
from support.oracles import oracle
from support.oracles.moe_oracle import GPT_OSS, Layer

CASES = covering_cases([(1,), (2, 20), (65,)], [(5, 5), (40, 3), (128, 4), (1024, 32)], [True, False])


def choices(logits, top_k, normalize):
    ids = np.argsort(-logits, axis=-1, kind="stable")[..., :top_k]
    terms = np.exp(logits - logits.max(axis=-1, keepdims=True))
    chosen = np.take_along_axis(terms, ids, axis=-1)
    return ids, chosen / (chosen if normalize else terms).sum(axis=-1, keepdims=True)


def routed(layer, router, **options):
    arrays = layer._asdict() | {"expert_ids": None, "expert_weights": None}
    return jbs.moe(**arrays, router=router, activation=GPT_OSS, **options)


def with_exact_logits(rng, tokens, experts, top_k, normalize=True):
    """Returns a layer and a router whose logits are multiples of 1/8, so that many tie and none is rounded."""
    layer = Layer.random(rng, tokens, top_k, experts, k=64, hidden=64, n=24, dtype=jnp.bfloat16)
    x, weight, bias = (rng.integers(-1, 2, shape) for shape in (layer.x.shape, (64, experts), experts))
    router = jbs.Router(jnp.asarray(weight / 8, jnp.bfloat16), top_k, jnp.asarray(bias, jnp.float32), normalize)
    ids, weights = choices(x @ weight / 8 + bias, top_k, normalize)
    return layer._replace(x=jnp.asarray(x, jnp.bfloat16), expert_ids=ids, expert_weights=weights), router


@pytest.mark.parametrize(
    ("kernel_backend", "tokens", "sizes", "normalize"),
    [
        *(on("sm90", *case) for case in CASES),
        on("sm80", *CASES[1]),
        *(on("cpu", (3,), (40, 3), x) for x in (True, False)),
    ],
    indirect=["kernel_backend"],
)
def test_values(kernel_backend, rng, tokens, sizes, normalize):
    layer, router = with_exact_logits(rng, tokens, *sizes, normalize)

    @jax.jit
    @jbs.overlap
    def run(layer, router):
        ids, weights = router(layer.x)
        given = layer._replace(expert_ids=ids, expert_weights=weights).run(implementation=kernel_backend)
        return ids, weights, given, routed(layer, router, implementation=kernel_backend)

    ids, weights, *results = run(layer, router)
    np.testing.assert_array_equal(ids, layer.expert_ids)
    np.testing.assert_allclose(weights, layer.expert_weights, rtol=1e-5)
    for result in results:
        layer.assert_gives(result)


def test_with_a_prologue_and_only_some_experts(implementation, rng):
    layer, router = with_exact_logits(rng, (3,), 8, 4)
    local = layer._replace(
        **{name: getattr(layer, name)[2:5] for name in ("gate_up", "down", "gate_up_bias", "down_bias")}
    )
    options = {"prologue": lambda x: -x / 2, "group_offset": 2, "implementation": implementation}
    local.assert_gives(jax.jit(lambda x: routed(local._replace(x=x), router, **options))(-2 * layer.x), offset=2)


@pytest.mark.gpu
def test_logits_that_are_not_finite_spoil_only_their_token(rng):
    layer, router = with_exact_logits(rng, (3,), 40, 3)
    got = jax.jit(routed)(layer._replace(x=layer.x.at[1, 0].set(jnp.nan)), router)
    assert np.isnan(oracle.values(got[1])).all()
    np.testing.assert_array_equal(got[::2], jax.jit(routed)(layer, router)[::2])


def test_the_routers_gradient_is_that_of_its_plain_form(rng):
    layer, weight = Layer.random(rng, (4,)), normal(rng, 96, 5, dtype=jnp.float32) / 8

    def plain(weight):
        logits, ids = jax.lax.top_k(jnp.matmul(layer.x, weight, precision="highest"), 3)
        return layer._replace(expert_ids=ids, expert_weights=jax.nn.softmax(logits)).run().sum()

    got = jax.jit(jax.grad(lambda w: routed(layer, jbs.Router(w, 3), precision="highest").sum()))(weight)
    np.testing.assert_allclose(got, jax.jit(jax.grad(plain))(weight), rtol=1e-3, atol=1e-3)


@pytest.mark.nvrtc
@pytest.mark.slow
def test_a_layer_is_one_call(rng):
    layer, router = with_exact_logits(rng, (1,), 8, 2)
    layer = layer._replace(**jbs.prepare({"gate_up": layer.gate_up, "down": layer.down}, target="sm90"))
    reports = jbs.explain(lambda *both: routed(*both, prologue=jnp.tanh), layer, router, target="sm90")
    assert [report.op for report in reports] == ["matmul", "dispatch", "ragged_dot", "ragged_dot", "combine"]
    assert [report.fused for report in reports[:2]] == [("tanh", "bias"), ("top_k", "softmax")]
    assert {report.config["call"] for report in reports} == {0}


@pytest.mark.nvrtc
def test_dispatch_does_not_choose_again_for_ids_that_were_reshaped(monkeypatch, rng):
    monkeypatch.setattr("jax_blockscale.backends.cuda.compiler.cubin", lambda *_: b"")
    layer, router = with_exact_logits(rng, (2,), 8, 2)

    def run(layer, router):
        ids, weights = (each.reshape(2, 1) for each in router(layer.x[:1]))
        return jbs.moe(layer.x, layer.gate_up, layer.down, ids, weights)

    reports = jbs.explain(jbs.overlap(run), layer, router, target="sm90")
    assert [report.fused for report in reports if report.op == "dispatch"] == [()]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({}, TypeError, "either expert_ids and expert_weights, or a router"),
        ({"router": jbs.Router(np.ones((96, 5)), 2), "expert_ids": [[0]]}, TypeError, "either expert_ids"),
        ({"router": np.ones((96, 5))}, TypeError, "router must be a Router"),
        ({"router": jbs.Router(np.ones((96, 5)), 6)}, ValueError, "top_k=6 must be from 1 to the router's 5"),
        ({"router": jbs.Router(np.ones(96), 1)}, ValueError, r"must be \[K, E\]"),
        ({"router": jbs.Router(np.ones((96, 4)), 1)}, ValueError, "the router has 4 experts, but the layer has 5"),
    ],
)
def test_errors(rng, changes, error, message):
    layer = Layer.random(rng, (1,))
    with pytest.raises(error, match=message):
        jbs.moe(layer.x, layer.gate_up, layer.down, **changes)
