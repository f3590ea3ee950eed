"""The contract of `moe`, on every back end."""

import functools
from typing import Any, NamedTuple

import epilogue_cases
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs

MOST = 2**31 - 1
GPT_OSS = functools.partial(jbs.swiglu, alpha=1.702, limit=7.0, offset=1.0)


def gpt_oss(y):
    gate, up = np.minimum(y[..., ::2], 7), np.clip(y[..., 1::2], -7, 7)
    return gate * epilogue_cases.sigmoid(1.702 * gate) * (up + 1)


class Layer(NamedTuple):
    x: Any
    gate_up: Any
    down: Any
    expert_ids: Any
    expert_weights: Any
    gate_up_bias: Any
    down_bias: Any

    @classmethod
    def random(cls, rng, tokens=(37,), top_k=3, experts=5, k=96, hidden=64, n=72, dtype=jnp.float32, format="mxfp4"):
        def normal(*shape, scale=1.0):
            return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(dtype))

        shapes = ((k, 2 * hidden), (hidden, n))
        weights = (jbs.quantize(normal(experts, *shape, scale=0.3), format, axis=1) for shape in shapes)
        ids, biases = rng.integers(0, experts, (*tokens, top_k)), (normal(experts, 2 * hidden), normal(experts, n))
        return cls(normal(*tokens, k), *weights, ids, normal(*tokens, top_k), *biases)

    def run(self, **options):
        return jbs.moe(**self._asdict(), activation=GPT_OSS, precision="highest", **options)

    def assert_gives(self, result, offset=0):
        """Token by token in float64. The bound follows the products' errors, and three roundings, to the result."""
        x, gate_up, down, _, weights, gate_up_bias, down_bias = map(oracle.values, self)
        rounding, exact, bound = float(jnp.finfo(self.x.dtype).eps) / 2, *np.zeros((2, *result.shape))
        for *token, choice in np.ndindex(weights.shape):
            if not 0 <= (expert := int(self.expert_ids[*token, choice]) - offset) < len(down):
                continue
            first = oracle.Product(x[*token], gate_up[expert], gate_up_bias[expert])
            hidden = gpt_oss(first.exact)
            # The activation's slope is under 9 in the gate and at most 7 in the other.
            moved = 9 * first.bound[::2] + 7 * first.bound[1::2] + (rounding + 1e-5) * np.abs(hidden) + 1e-5
            second, weight = oracle.Product(hidden, down[expert], down_bias[expert]), weights[*token, choice]
            exact[*token] += weight * second.exact
            bound[*token] += abs(weight) * (
                second.bound + moved @ np.abs(down[expert]) + rounding * np.abs(second.exact)
            )
        assert (result.dtype, result.shape) == (self.x.dtype, (*x.shape[:-1], down.shape[-1]))
        epilogue_cases.assert_close(result, exact, bound)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": (2, 19), "dtype": jnp.bfloat16},
        {"tokens": (), "top_k": 1, "format": "nvfp4"},
        {"tokens": (600,), "top_k": 2, "experts": 70, "k": 33, "hidden": 5, "n": 7, "dtype": jnp.float16},
    ],
    ids=["gpt-oss", "one token", "odd sizes"],
)
def test_a_layer(rng, epilogue_backend, sizes):
    layer = Layer.random(rng, **sizes)
    result = layer.run(implementation=epilogue_backend)
    layer.assert_gives(result)
    np.testing.assert_array_equal(layer.run(implementation=epilogue_backend), result)


@pytest.mark.parametrize("offset", [0, 3, -2, MOST - 1])
def test_ids_of_no_local_expert_contribute_zero(rng, epilogue_backend, offset):
    layer = Layer.random(rng)
    ids = rng.choice([-MOST - 1, -1, 0, 2, 4, 5, 7, 8, MOST], layer.expert_ids.shape)
    is_local = (offset <= ids) & (ids < offset + 5)
    layer = layer._replace(expert_ids=ids, expert_weights=jnp.where(is_local, layer.expert_weights, jnp.nan))
    layer = layer._replace(x=jnp.where(is_local.any(-1, keepdims=True), layer.x, jnp.nan))
    layer.assert_gives(layer.run(group_offset=offset, implementation=epilogue_backend), offset)


def test_gate_and_up_as_a_pair(rng, implementation):
    layer = Layer.random(rng)
    weights, biases = ((both[..., 0::2], both[..., 1::2]) for both in (layer.gate_up, layer.gate_up_bias))
    for pairs in ({"gate_up": weights}, {"gate_up_bias": biases}, {"gate_up": weights, "gate_up_bias": biases}):
        layer.assert_gives(layer._replace(**pairs).run(implementation=implementation))


@pytest.mark.parametrize("input_format", ["fp8_1x128", "mxfp8"])
def test_both_products_take_the_input_format(rng, implementation, input_format):
    """Each product is held to the oracle on the very values that it is given."""
    layer = Layer.random(rng, top_k=1, k=200, hidden=160, dtype=jnp.bfloat16)
    layer = layer._replace(expert_ids=np.sort(layer.expert_ids, axis=0), expert_weights=jnp.full((37, 1), 0.5))
    options = {"input_format": input_format, "implementation": implementation}
    sizes = np.bincount(layer.expert_ids[:, 0], minlength=5)
    hidden = jbs.ragged_dot(layer.x, layer.gate_up, sizes, bias=layer.gate_up_bias, epilogue=jbs.swiglu, **options)
    product = oracle.RaggedProduct(
        jbs.quantize(hidden, input_format), layer.down, sizes, layer.down_bias, is_tight=False
    )
    product.assert_is(2 * jbs.moe(**layer._asdict(), **options))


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
    reports = epilogue_cases.sm90_reports(Layer.run, layer)
    assert [report.op for report in reports] == ["dispatch", "ragged_dot", "ragged_dot", "combine"]
    assert {report.implementation for report in reports} == {"sm90"}
    assert {"bias", "logistic"} <= {*reports[1].fused}
    assert not any(report.outside for report in reports)
