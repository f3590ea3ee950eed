"""Tests `quantize_params` and `intercept` on meshes: weights keep their shardings, and are not gathered."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jax_blockscale as jbs
from support import meshes
from support.intercepted import assert_close, in_float64, parameters
from support.oracles import oracle

D = 128
SHAPES = {"in": (2, D, 4, 32), "out": (2, 4, 32, D), "gate_up": (2, D, 2, 192), "down": (2, 192, D)}
SPECS = {
    "in": P(None, None, "model"),
    "out": P(None, "model"),
    "gate_up": P(None, None, None, "model"),
    "down": P(None, "model"),
}


def layers(params, x, summed=lambda y: y, **of_sums):
    """Runs tensor-parallel layers. `summed` and `of_sums` say what becomes of a sum over shards."""

    def layer(x, w):
        heads = jnp.tanh(jnp.einsum("td,dhs->ths", x, w["in"]))
        x += summed(jnp.einsum("ths,hsd->td", heads, w["out"], **of_sums))
        gate, up = jnp.einsum("td,dgf->gtf", x, w["gate_up"])
        return x + summed(jnp.einsum("tf,fd->td", jax.nn.silu(gate) * up, w["down"], **of_sums)) / 8, None

    return lax.scan(layer, x, params)[0]


def run(mesh, model, params, specs, x, x_spec, plain, format="nvfp4"):
    """Quantizes sharded parameters and runs the model, and checks both against one device."""
    whole = jbs.quantize_params(plain, params, x, format=format)
    placed = {name: jax.device_put(params[name], NamedSharding(mesh, spec)) for name, spec in specs.items()}
    with jax.set_mesh(mesh) if AxisType.Explicit in mesh.axis_types else contextlib.nullcontext():
        sharded_x = jax.device_put(x, NamedSharding(mesh, x_spec))
        packed = jbs.quantize_params(model, placed, sharded_x, format=format)
        reports = jbs.explain(jbs.intercept(model), packed, sharded_x)
    for name, q in packed.items():
        np.testing.assert_array_equal(oracle.values(q), oracle.values(whole[name]))
        expected = jbs.partition_specs(q, placed[name].sharding)
        for leaf, sharding in zip(jax.tree.leaves(q), jax.tree.leaves(expected), strict=True):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    assert "dequantize" not in [report.op for report in reports], reports

    def flat(x, *weights):
        return jbs.intercept(model)(dict(zip(packed, weights, strict=True)), x)

    outcome = meshes.run(mesh, flat, (x, *packed.values()), (x_spec, *(specs[name] for name in packed)))
    assert_close(outcome.result, in_float64(plain, whole, x))
    return outcome


@pytest.fixture
def x(rng):
    return rng.standard_normal((4, D)).astype(np.float32)


def test_tensor_parallel_layers_only_sum(rng, mesh, x):
    model = functools.partial(layers, out_sharding=P("data")) if mesh.are_all_axes_explicit else layers
    outcome = run(mesh, model, parameters(rng, **SHAPES), SPECS, x, P("data"), layers)
    assert outcome.counts == {"all-reduce": 2}


@pytest.mark.slow
@pytest.mark.parametrize("is_outside", [False, True])
def test_shard_map(rng, mesh, x, is_outside):
    local = functools.partial(layers, summed=lambda y: lax.psum(y, "model"))
    mapped = functools.partial(jax.shard_map, mesh=mesh, out_specs=P("data"))
    params = parameters(rng, **SHAPES)
    if not is_outside:
        outcome = run(mesh, mapped(local, in_specs=(SPECS, P("data"))), params, SPECS, x, P("data"), layers)
        assert outcome.counts == {"all-reduce": 2}
        return
    whole = jbs.quantize_params(layers, params, x, format="nvfp4")
    packed = {name: jbs.device_put(q, NamedSharding(mesh, SPECS[name])) for name, q in whole.items()}
    specs = {name: jbs.partition_specs(q, SPECS[name]) for name, q in packed.items()}
    got = jax.jit(mapped(jbs.intercept(local), in_specs=(specs, P("data"))))(
        packed, *meshes.put(mesh, [x], [P("data")])
    )
    assert_close(got, in_float64(layers, whole, x))


@pytest.mark.slow
def test_shard_map_divides_weights_that_were_prepared_whole(rng, x):
    mesh, params = meshes.make("auto"), parameters(rng, **SHAPES)
    local = functools.partial(layers, summed=lambda y: lax.psum(y, "model"))
    model = jax.shard_map(local, mesh=mesh, in_specs=(SPECS, P()), out_specs=P())
    # Shards of 48 hold whole NVFP4 blocks, but not MXFP4's.
    for format, expanded in ("nvfp4", []), ("mxfp4", ["down"]):
        packed = jbs.quantize_params(model, params, x, format=format)
        reports = jbs.explain(jbs.intercept(model), packed, x)
        assert [report.config["weight"] for report in reports if report.op == "dequantize"] == expanded
        with jax.set_mesh(mesh):
            got = jax.jit(jbs.intercept(model))(jax.device_get(packed), x)
        assert_close(got, in_float64(layers, packed, x))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("way", ["all_gather", "constraint"])
def test_fsdp_gathers_packed_bytes(rng, mesh, x, way, axis):
    def plain(params, x):
        return jnp.tanh(x @ params["w"])

    def gathered(params, x):
        if way == "all_gather":
            return plain({"w": lax.all_gather(params["w"], "data", axis=axis, tiled=True)}, x)
        put = jax.sharding.reshard if mesh.are_all_axes_explicit else lax.with_sharding_constraint
        return plain({"w": put(params["w"], NamedSharding(mesh, P()))}, x)

    specs = {"w": P(*[None] * axis, "data")}
    model = gathered
    if way == "all_gather":
        model = jax.shard_map(gathered, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))
    outcome = run(mesh, model, parameters(rng, w=(D, D)), specs, x, P("data"), plain)
    assert {*outcome.collectives["all-gather"]} <= {"u8", "u32"}


@pytest.mark.slow
def test_a_sharded_tied_table(rng, mesh):
    def model(params, tokens, **options):
        return params["table"].at[tokens].get(**options) @ params["table"].T

    sharded = functools.partial(model, out_sharding=P("data")) if mesh.are_all_axes_explicit else model
    params, tokens = parameters(rng, table=(256, D)), rng.integers(0, 256, 4, np.int32)
    outcome = run(mesh, sharded, params, {"table": P("model")}, tokens, P("data"), model, lambda *_: "mxfp4")
    assert "u8" not in outcome.collectives.get("all-gather", ())


def test_pmap_inside_and_outside(rng, x):
    def model(w, x):
        return jnp.tanh(jnp.einsum("d,dhs->hs", x, w))

    w = jbs.quantize_params(model, parameters(rng, w=(D, 2, 8))["w"], x[0], format="mxfp4")
    mapped = functools.partial(jax.pmap, in_axes=(None, 0), devices=jax.devices("cpu")[: len(x)])
    for function in mapped(jbs.intercept(model)), jbs.intercept(mapped(model)):
        assert_close(function(jax.device_get(w), x), in_float64(jax.vmap(model, (None, 0)), w, x))
        assert [report.op for report in jbs.explain(function, w, x)] == ["matmul"]


def test_a_jit_keeps_its_shardings(rng, x):
    sharding = NamedSharding(meshes.make("auto"), P("data"))
    inner = jax.jit(lambda w, x: x @ w, in_shardings=(sharding, sharding), out_shardings=sharding)
    w = jbs.quantize_params(inner, parameters(rng, w=(D, 8))["w"], x, format="mxfp4")
    y = jbs.intercept(inner)(jax.device_get(w), x)
    assert y.sharding == sharding
    oracle.assert_product(y, x, w)


@pytest.mark.slow
def test_a_recipe_trains_on_shards(rng, mesh, x):
    def loss(model, params, x):
        return jnp.sin(model(params, x)).sum()

    def step(model, x, *weights):
        return jax.grad(jbs.intercept(functools.partial(loss, model), recipe="mxfp8"))(
            dict(zip(SHAPES, weights, strict=True)), x
        )

    model = functools.partial(layers, out_sharding=P()) if mesh.are_all_axes_explicit else layers
    arrays = (x, *parameters(rng, **SHAPES | {"gate_up": (2, D, 2, 128), "down": (2, 128, D)}).values())
    outcome = meshes.run(mesh, functools.partial(step, model), arrays, (P(), *SPECS.values()))
    meshes.assert_as_on_one_device(outcome.result, functools.partial(step, layers), arrays)


@pytest.mark.parametrize(
    ("spec", "message"), [(P(None, None, "model"), "only the first"), (P(None, "model"), "whole blocks")]
)
def test_a_sharding_that_cannot_be_kept_is_refused_by_path(x, spec, message):
    w = jax.device_put(jnp.ones((2, 4, 16, 8)), NamedSharding(meshes.make("auto"), spec))
    with pytest.raises(ValueError, match=f"cannot quantize out: .*{message}"):
        jbs.quantize_params(
            lambda p, x: lax.map(lambda w: jnp.tensordot(x, w), p["out"]), {"out": w}, jnp.ones((4, 16)), format="mxfp4"
        )
