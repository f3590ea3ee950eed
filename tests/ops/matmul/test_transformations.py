"""Tests `matmul` under JAX's transformations, on every back end."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.operands import normal, random_weight
from support.oracles import oracle


@pytest.fixture
def layer(implementation):
    return lambda x, w, bias: jbs.matmul(x, w, bias=bias, implementation=implementation)


def layer_operands(rng, batch, m=5, k=96, n=70, format="nvfp4"):
    """Returns x, a prepared weight and a bias, each with the leading axes `batch`."""
    x, bias = normal(rng, *batch, m, k), normal(rng, *batch, n)
    return x, jbs.prepare(random_weight(rng, format, *batch, k, n)), bias


def devices_of(implementation):
    return jax.devices("cpu") if implementation == "cpu" else jax.devices()


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("axes", [axes for axes in itertools.product([0, None], repeat=3) if 0 in axes], ids=str)
def test_vmap_over_any_operands(rng, layer, axes):
    x, w, bias = (value if axis == 0 else value[0] for value, axis in zip(layer_operands(rng, (3,)), axes, strict=True))
    oracle.assert_product(jax.vmap(layer, axes)(x, w, bias), x, w, bias[..., None, :])


def test_nested_vmap_over_inner_axes(rng, layer):
    x, w, bias = layer_operands(rng, (3,))
    nested = jax.vmap(jax.vmap(layer, (None, 0, 1)), (1, None, None), out_axes=2)
    oracle.assert_product(nested(x, w, bias.T), x[None], w[:, None], bias[:, None, None])


def test_vmap_over_a_tensor_scale(rng, layer):
    x, w, bias = layer_operands(rng, ())
    data, scales, _ = w.to_packed()

    def rescaled(scale):
        return jbs.from_packed(data, scales, "nvfp4", tensor_scale=scale).T

    factors = jnp.array([0.5, 3.0])
    result = jax.vmap(lambda scale: layer(x, rescaled(scale), bias))(factors)
    oracle.assert_product(result, x, jax.vmap(rescaled)(factors), bias)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.nvrtc)])
@pytest.mark.parametrize("axes", [(0, None, None), (None, None, 0), (0, None, 0)], ids=str)
def test_vmap_hands_a_shared_weight_to_one_call(rng, platform, axes):
    x, w, bias = (value if axis == 0 else value[0] for value, axis in zip(layer_operands(rng, (7,)), axes, strict=True))
    w = jbs.prepare(w, target={"cpu": "cpu", "cuda": "sm90"}[platform])
    mapped = jax.jit(jax.vmap(lambda x, w, bias: jbs.matmul(x, w, bias=bias), axes))
    text = mapped.trace(x, w, bias).lower(lowering_platforms=(platform,)).as_text()
    assert sum("custom_call @jax_blockscale" in line and "2304xui8" in line for line in text.splitlines()) == 1
    assert "7x2x2x2304xui8" not in text
    assert "1x2x2x2304xui8" in text


@pytest.mark.parametrize("form", [jbs.prepare, jbs.unprepare])
def test_scan_over_stacked_layers(rng, layer, form):
    x, w, bias = layer_operands(rng, (4,), k=80, n=80, format="mxfp4")

    def step(x, parameters):
        y = layer(x, *parameters)
        return y, (x, y)

    _, (inputs, outputs) = jax.lax.scan(step, x[0], (form(w), bias))
    oracle.assert_product(outputs, inputs, w, bias[:, None])


@pytest.mark.parametrize("weight_axis", [0, None])
def test_pmap(rng, implementation, layer, weight_axis):
    devices = devices_of(implementation)
    x, w, bias = layer_operands(rng, (len(devices),))
    w = w if weight_axis == 0 else w[0]
    oracle.assert_product(
        jax.pmap(layer, in_axes=(0, weight_axis, 0), devices=devices)(x, w, bias), x, w, bias[:, None]
    )


def test_disabled_jit(rng, layer):
    x, w, bias = layer_operands(rng, ())
    with jax.disable_jit():
        oracle.assert_product(layer(x, w, bias), x, w, bias)


@pytest.fixture
def mesh():
    return jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])


def test_shard_map_tracks_varying_axes(rng, mesh):
    x, w, _ = jax.device_put(layer_operands(rng, (), m=8), NamedSharding(mesh, P()))
    sharded = functools.partial(jax.shard_map, jbs.matmul, mesh=mesh, in_specs=(P("rows"), P()))
    oracle.assert_product(jax.jit(sharded(out_specs=P("rows")))(x, w), x, w)
    with pytest.raises(ValueError, match="out_specs"):
        sharded(out_specs=P())(x, w)
