"""Tests that the policies of `jax.checkpoint` save our products as they do JAX's."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

import jax_blockscale as jbs
from support.derivatives import assert_agrees, equations, gradients
from support.operands import host_normal

M, K = 6, 32
PRODUCTS = ("dot_general", "ragged_dot_general", "jbs_matmul", "jbs_ragged_dot")

policies = jax.checkpoint_policies
DOTS, UNBATCHED = policies.dots_saveable, policies.dots_with_no_batch_dims_saveable
OFFLOADED = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
NAMED = policies.save_only_these_names("hidden")


def count(block, policy, x, *rest):
    """Returns the number of products in the value and the gradient of a checkpointed block."""
    total = jax.value_and_grad(lambda x, *rest: jnp.sin(block(x, *rest)).sum())
    if policy != "no checkpoint":
        total = jax.value_and_grad(jax.checkpoint(lambda x, *rest: jnp.sin(block(x, *rest)).sum(), policy=policy))
    return sum(equation.primitive.name in PRODUCTS for equation in equations(total, x, *rest))


@pytest.fixture
def operands(rng):
    return host_normal(rng, M, K), jbs.quantize(host_normal(rng, 2, K, K) / 6, "mxfp4", axis=1)


IDS = np.arange(M)[:, None] % 2
# With each call is whether it has a batch axis.
CALLS = {
    "matmul": (lambda x, w: jbs.matmul(x[None], w[0]), False),
    "epilogue": (lambda x, w: jbs.matmul(x, w[0], epilogue=jbs.swiglu), False),
    "softmax": (lambda x, w: jbs.matmul(x, w[0], epilogue=lambda y: jax.nn.softmax(jnp.tanh(y))), False),
    "recipe": (lambda x, w: jbs.matmul(x, jnp.ones((K, K)), recipe="mxfp8"), False),
    "recipe and epilogue": (lambda x, w: jbs.matmul(x, jnp.ones((K, K)), recipe="mxfp8", epilogue=jnp.tanh), False),
    "constant": (lambda x, w: x * jbs.matmul(jnp.ones((M, K)), w[0], epilogue=jnp.tanh), False),
    "shared x": (lambda x, w: jbs.einsum("mk,ekn->emn", x, w), False),
    "vmap": (lambda x, w: jax.vmap(lambda row: jbs.matmul(row, w[0], epilogue=jnp.tanh))(x), False),
    "scan": (lambda x, w: jax.lax.scan(lambda x, w: (jbs.matmul(x, w, epilogue=jnp.tanh), None), x, w)[0], False),
    "batched": (lambda x, w: jbs.matmul(x.reshape(2, -1, K), w), True),
    "ragged_dot": (lambda x, w: jbs.ragged_dot(x, w, [2, 3], epilogue=jax.nn.gelu), True),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_saved_product_is_computed_once(operands, name):
    block, is_batched = CALLS[name]
    once = count(block, "no checkpoint", *operands)
    assert count(block, None, *operands) == once + 1
    assert count(block, DOTS, *operands) == once
    assert count(block, UNBATCHED, *operands) == count(block, OFFLOADED, *operands) == once + is_batched


def test_an_inner_policy_holds_within_an_outer_checkpoint(operands):
    inner = jax.checkpoint(lambda x, w: jnp.sin(jbs.matmul(x, w[0])), policy=DOTS)
    plain = jax.checkpoint(lambda x, w: jnp.sin(x @ w), policy=DOTS)
    assert count(inner, None, *operands) == count(plain, None, operands[0], jnp.ones((K, K)))


def test_moe_is_saved(operands):
    def block(x, w):
        return jbs.moe(x, w, w, IDS, jnp.ones(IDS.shape), activation=jnp.tanh)

    def runs(policy):
        total = jax.value_and_grad(jax.checkpoint(lambda *a: jnp.sin(block(*a)).sum(), policy=policy))
        return sum(each.primitive.name in (*PRODUCTS, "jbs_per_shard") for each in equations(total, *operands))

    assert runs(DOTS) == runs(policies.everything_saveable) < runs(None)


def test_attention_saves_its_output_and_its_log_sum_exp(rng, capsys):
    def checkpointed(policy):
        return jax.checkpoint(
            lambda q: jnp.sin(jbs.dot_product_attention(q, q, q, is_causal=True)).sum(), policy=policy
        )

    def runs(policy):
        traced = equations(jax.value_and_grad(checkpointed(policy)), query)
        return sum(
            each.primitive.name in ("jbs_attention", "jbs_attention_backward", "jbs_per_shard") for each in traced
        )

    query = host_normal(rng, 1, M, 2, 8)
    assert (runs(DOTS), runs(UNBATCHED), runs(None)) == (2, 3, 3)
    print_saved_residuals(checkpointed(DOTS), query)
    saved = [line.split()[0] for line in capsys.readouterr().out.splitlines() if " output of " in line]
    assert sorted(saved) == [f"f32[1,{M},2,8]", f"f32[1,{M},2]"]
    np.testing.assert_allclose(*(jax.jit(jax.grad(checkpointed(each)))(query) for each in (DOTS, None)), rtol=1e-6)


def model(x, w):
    hidden = jax.nn.gelu(checkpoint_name(x @ w[0] + 1, "hidden"))
    heads = jnp.einsum("emk,ekn->emn", (x + hidden @ w[1]).reshape(2, -1, K), w)
    return jax.lax.ragged_dot(jnp.sin(heads).reshape(M, K), w, jnp.array([2, 4]))


POLICIES = {
    "nothing": None,
    "dots": DOTS,
    "no batch": UNBATCHED,
    "offloaded": OFFLOADED,
    "name": NAMED,
    "other names": policies.save_any_names_but_these("hidden"),
    "offloaded name": policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    "both": policies.save_from_both_policies(NAMED, lambda primitive, *_, **__: primitive.name == "ragged_dot_general"),
    "by shape": lambda primitive, *avals, **_: primitive.name == "dot_general" and avals[0].shape == (2, M // 2, K),
}


# A kernel's activation is saved beside its input where a product that is computed again reads it.
ACTIVATIONS = {
    "dots": ["f32[2,3,32]"],
    "name": ["f32[6,32]"],
    "offloaded name": ["f32<host>[6,32]"],
    "both": ["f32[6,32]"],
    "by shape": ["f32[2,3,32]"],
}


def checkpointed(policy):
    return jax.checkpoint(lambda x, w: jnp.sin(model(x, w)), policy=policy)


@pytest.mark.parametrize("name", POLICIES)
def test_an_intercepted_model_saves_what_the_plain_one_does(operands, name, capsys):
    def saved(function, x, w):
        print_saved_residuals(lambda x: function(x, w), x)
        lines = capsys.readouterr().out.splitlines()
        return collections.Counter(line.split()[0] for line in lines if " output of " in line)

    (x, w), plain = operands, checkpointed(POLICIES[name])
    ours, dense = jbs.intercept(plain), jbs.dequantize(w)
    assert count(ours, "no checkpoint", x, w) == count(plain, "no checkpoint", x, dense)
    assert saved(ours, x, w) == saved(plain, x, dense) + collections.Counter(ACTIVATIONS.get(name))


@pytest.mark.parametrize("name", ["dots", *(pytest.param(x, marks=pytest.mark.slow) for x in ("name", "offloaded"))])
def test_gradients_are_unchanged(operands, name):
    with jax.default_matmul_precision("highest"):
        assert_agrees(gradients(0), jbs.intercept(checkpointed(POLICIES[name])), checkpointed(None), *operands)


def test_a_name_in_an_epilogue_saves_the_product(operands):
    def gated(y):
        return jax.nn.silu(checkpoint_name(y[:, ::2], "hidden")) * checkpoint_name(y[:, 1::2], "hidden")

    block = functools.partial(jbs.matmul, epilogue=gated)
    x, w = operands
    assert (count(block, NAMED, x, w[0]), count(block, None, x, w[0])) == (2, 3)
