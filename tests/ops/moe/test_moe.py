"""Checks the contract of `moe` on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.oracles import oracle
from support.oracles.moe_oracle import Layer

INT32_MAX = 2**31 - 1


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": (2, 19), "dtype": jnp.bfloat16},
        pytest.param({"tokens": (), "top_k": 1, "format": "nvfp4"}, marks=pytest.mark.gfx950_sample),
        {"tokens": (600,), "top_k": 2, "experts": 70, "k": 33, "hidden": 5, "n": 7, "dtype": jnp.float16},
    ],
    ids=["gpt-oss", "one token", "odd sizes"],
)
def test_a_layer(rng, epilogue_backend, sizes):
    layer = Layer.random(rng, **sizes)
    result = layer.run(implementation=epilogue_backend)
    layer.assert_gives(result)
    np.testing.assert_array_equal(layer.run(implementation=epilogue_backend), result)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("offset", [0, 3, -2, INT32_MAX - 1])
def test_ids_of_no_local_expert_contribute_zero(rng, epilogue_backend, offset):
    layer = Layer.random(rng)
    ids = rng.choice([-INT32_MAX - 1, -1, 0, 2, 4, 5, 7, 8, INT32_MAX], layer.expert_ids.shape)
    is_local = (offset <= ids) & (ids < offset + 5)
    layer = layer._replace(expert_ids=ids, expert_weights=jnp.where(is_local, layer.expert_weights, jnp.nan))
    layer = layer._replace(x=jnp.where(is_local.any(-1, keepdims=True), layer.x, jnp.nan))
    layer.assert_gives(layer.run(group_offset=offset, implementation=epilogue_backend), offset)


@pytest.mark.parametrize(("size", "gain"), [(1, 4), (16, 2**-6)], ids=["results", "hidden values"])
def test_float16_experts_are_weighted_before_they_are_narrowed(implementation, size, gain):
    """Each expert gives 2^17, from hidden values of 2^10 or of 2^18."""
    gate_up, down = (
        jbs.quantize(w, "mxfp4", axis=1) for w in (jnp.ones((2, 32, 64)), jnp.full((2, 32, 32), 1.0 * gain))
    )
    x, ids = jnp.full((2, 32), size, jnp.float16), np.array([[1, -1], [0, 1]])
    weights = np.array([[0.125, 0], [1, -0.75]], np.float16)
    result = jbs.moe(x, gate_up, down, ids, weights, implementation=implementation)
    np.testing.assert_array_equal(result, np.array([[2**14] * 32, [2**15] * 32], np.float16), strict=True)


def test_a_float16_gradient_is_summed_before_it_is_narrowed():
    """The two choices give x gradients of 2^18 and -7 * 2^15."""
    gate_up, down = jnp.ones((2, 32, 64)), jnp.full((2, 32, 32), 4.0)

    def total(x):
        return jbs.moe(x, gate_up, down, np.array([0, 1]), np.array([1, -0.875], np.float16)).sum()

    np.testing.assert_array_equal(jax.grad(total)(jnp.ones(32, jnp.float16)), np.full(32, 2**15))


def test_gate_and_up_as_a_pair(rng, implementation):
    layer = Layer.random(rng)
    weights, biases = ((both[..., 0::2], both[..., 1::2]) for both in (layer.gate_up, layer.gate_up_bias))
    for pairs in ({"gate_up": weights}, {"gate_up_bias": biases}, {"gate_up": weights, "gate_up_bias": biases}):
        layer.assert_gives(layer._replace(**pairs).run(implementation=implementation))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("input_format", ["fp8_1x128", "mxfp8"])
def test_both_matmuls_take_the_input_format(rng, implementation, input_format):
    """Each matmul is compared with the oracle on the very values that it is given."""
    layer = Layer.random(rng, top_k=1, k=200, hidden=160, dtype=jnp.bfloat16)
    layer = layer._replace(expert_ids=np.sort(layer.expert_ids, axis=0), expert_weights=jnp.full((37, 1), 0.5))
    options = {"input_format": input_format, "implementation": implementation}
    sizes = np.bincount(layer.expert_ids[:, 0], minlength=5)
    hidden = jbs.ragged_dot(layer.x, layer.gate_up, sizes, bias=layer.gate_up_bias, epilogue=jbs.swiglu, **options)
    expected = oracle.RaggedProduct(
        jbs.quantize(hidden, input_format), layer.down, sizes, layer.down_bias, is_tight=False
    )
    expected.assert_is(2 * jbs.moe(**layer._asdict(), **options))


@pytest.mark.parametrize("sizes", [{"tokens": (0,)}, {"top_k": 0}], ids=str)
def test_nothing_to_route(rng, implementation, sizes):
    layer = Layer.random(rng, **sizes)
    layer.assert_gives(layer.run(implementation=implementation))


def test_vmap(rng, implementation):
    layer, offsets = Layer.random(rng, tokens=(2, 11)), np.array([0, 2])

    def run(x, offset):
        shared = {"expert_ids": layer.expert_ids[0], "expert_weights": layer.expert_weights[0]}
        return layer._replace(x=x, **shared).run(group_offset=offset, implementation=implementation)

    for x, offset, result in zip(layer.x, offsets, jax.jit(jax.vmap(run))(layer.x, offsets), strict=True):
        each = layer._replace(x=x, expert_ids=layer.expert_ids[0], expert_weights=layer.expert_weights[0])
        each.assert_gives(result, offset)


def test_a_sharded_hidden_size_adds_the_down_bias_once(rng, implementation):
    layer = Layer.random(rng)
    halves = [slice(0, 64), slice(64, 128)]
    data, scales, _ = layer.down.to_packed()
    downs = jbs.from_packed(*(jnp.stack(jnp.split(leaf, 2, axis=-1)) for leaf in (data, scales)), "mxfp4").mT
    gate_ups = jbs.stack([layer.gate_up[..., half] for half in halves])
    biases = jnp.stack([layer.gate_up_bias[:, half] for half in halves])

    def shard(gate_up, down, bias):
        local = layer._replace(gate_up=gate_up, down=down, gate_up_bias=bias)
        return local.run(axis_name="hidden", implementation=implementation)

    layer.assert_gives(jax.vmap(shard, axis_name="hidden")(gate_ups, downs, biases)[0])


def test_experts_sharded_in_shard_map(rng):
    layer, mesh = Layer.random(rng, experts=4), jax.sharding.Mesh(jax.devices("cpu")[:2], "experts")
    specs = Layer._make(P("experts") if name.startswith(("gate_up", "down")) else P() for name in Layer._fields)

    def shard(local):
        return jax.lax.psum(local.run(group_offset=2 * jax.lax.axis_index("experts")), "experts")

    sharded = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=(specs,), out_specs=P()))
    layer.assert_gives(sharded(jax.tree.map(np.asarray, layer)))


@pytest.mark.nvrtc
def test_a_layer_is_four_kernels_with_the_activation_fused(rng):
    layer = Layer.random(rng, dtype=jnp.bfloat16)
    layer = layer._replace(gate_up=jbs.prepare(layer.gate_up), down=jbs.prepare(layer.down))
    reports = jbs.explain(Layer.run, layer, target="sm90")
    assert [report.op for report in reports] == ["dispatch", "ragged_dot", "ragged_dot", "combine"]
    assert {report.implementation for report in reports} == {"sm90"}
    assert {"bias", "logistic"} <= {*reports[1].fused}
    assert not any(report.outside for report in reports)
