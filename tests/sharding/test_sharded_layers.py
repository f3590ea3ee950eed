"""`moe`, attention, `KVCache` and `matmul_reduce_scatter` give one device's results on eight CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import meshes
from support.derivatives import equations, kept_for_backward
from support.meshes import check
from support.operands import host_normal, random_operands, random_weight
from support.oracles import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")


def moe(x, gate_up, down, ids, weights, gate_up_bias, down_bias, **options):
    return jbs.moe(x, gate_up, down, ids, weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)


def moe_arrays(rng, format):
    weights = [host_normal(rng, 4, 32, 256) / 6, host_normal(rng, 4, 128, 32) / 6]
    weights = [jbs.prepare(jbs.quantize(w, format, axis=1)) if format else w for w in weights]
    routes = rng.integers(-1, 4, (2, 6, 2)).astype(np.int32), host_normal(rng, 2, 6, 2)
    return (host_normal(rng, 2, 6, 32), *weights, *routes, host_normal(rng, 4, 256), host_normal(rng, 4, 32))


def moe_specs(tokens, experts=None, hidden=None):
    first, second = P(experts, None, hidden), P(experts, hidden)
    return (P(tokens), first, second, P(tokens), P(tokens), second, P(experts))


@pytest.mark.parametrize(
    ("specs", "counts"),
    [
        (moe_specs("data"), {}),
        (moe_specs("data", experts="model"), {"all-reduce": 1}),
        (moe_specs(None, experts="data", hidden="model"), {"all-reduce": 1}),
        (moe_specs("data", experts="data"), {"all-gather": 3, "reduce-scatter": 1}),
    ],
    ids=["tokens", "tokens and experts", "experts and hidden", "tokens meet experts on one axis"],
)
def test_moe(rng, mesh, specs, counts):
    run = check(mesh, moe, moe_arrays(rng, "mxfp4"), specs, counts, out_shardings=NamedSharding(mesh, specs[0]))
    assert "u8" not in run.collectives.get("all-gather", [])


@pytest.mark.slow
def test_moe_gradients_stay_on_their_shards(rng, mesh):
    argnums, specs = (0, 1, 2, 4, 5, 6), moe_specs("data", experts="model")
    gradients = jax.grad(lambda *arrays: (moe(*arrays) ** 2).sum(), argnums)
    shardings = tuple(NamedSharding(mesh, specs[index]) for index in argnums)
    run = check(mesh, gradients, moe_arrays(rng, None), specs, None, out_shardings=shardings)
    assert set(run.collectives) == {"all-reduce"}


@pytest.mark.parametrize(
    ("policy", "matmuls"),
    [("no checkpoint", 4), ("dots_saveable", 4), ("dots_with_no_batch_dims_saveable", 6), ("nothing_saveable", 6)],
)
def test_on_explicit_axes_the_policy_says_whether_moe_runs_again(rng, policy, matmuls):
    def total(*arrays):
        return jnp.sin(moe(*arrays)).sum()

    if policy != "no checkpoint":
        total = jax.checkpoint(total, policy=getattr(jax.checkpoint_policies, policy))
    with jax.set_mesh(mesh := meshes.make("explicit")):
        arrays = meshes.put(mesh, moe_arrays(rng, "mxfp4"), moe_specs("data", experts="model"))
        names = [equation.primitive.name for equation in equations(jax.value_and_grad(total, (0, 4)), *arrays)]
    assert (names.count("jbs_ragged_dot"), names.count("jbs_per_shard")) == (matmuls, 0)


def test_the_backward_pass_of_moe_keeps_no_gathered_weight(rng):
    with jax.set_mesh(mesh := meshes.make("explicit")):
        specs = (P("data"), P(None, "data"), P(None, None, "data"), P("data"), P("data"), P(), P())
        x, gate_up, down, *rest = meshes.put(mesh, moe_arrays(rng, None), specs)
        kept = kept_for_backward(lambda *some: moe(*some, *rest), x, gate_up, down)
    shardings = [(array.shape, array.sharding.spec) for array in kept if array.shape in (gate_up.shape, down.shape)]
    assert shardings == [(w.shape, jax.typeof(w).sharding.spec) for w in (gate_up, down)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "specs",
    [
        pytest.param(moe_specs(None, "data", "model"), id="experts and hidden"),
        pytest.param(moe_specs("data", "data"), id="tokens meet experts on one axis", marks=pytest.mark.thorough),
    ],
)
def test_moe_gradients_on_explicit_axes(rng, specs):
    gradients = jax.value_and_grad(lambda *arrays: (moe(*arrays) ** 2).sum(), (0, 1, 2, 4, 5, 6))
    check(meshes.make("explicit"), gradients, moe_arrays(rng, None), specs, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe", "attention"])
def test_gradients_on_an_explicit_axis_beside_a_manual_one(rng, name):
    def gradients(function):
        return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1))

    function, arrays = moe, moe_arrays(rng, None)
    manual, specs = moe_specs("data"), moe_specs("data", experts="model")
    if name == "attention":
        function, arrays = jbs.dot_product_attention, [host_normal(rng, 2, 5, 4, 8) for _ in range(3)]
        manual, specs = (P("data"),) * 3, (P("data", None, "model"),) * 3
    mapped = jax.shard_map(function, in_specs=manual, out_specs=P("data"), axis_names={"data"})
    run = meshes.run(meshes.make("explicit"), gradients(mapped), arrays, specs)
    meshes.assert_as_on_one_device(run.result, gradients(function), arrays)


@pytest.mark.parametrize(
    "activation",
    [lambda y: jax.nn.relu(y) ** 2, pytest.param(jax.nn.gelu, marks=pytest.mark.slow)],
    ids=["custom rule", "gelu"],
)
def test_ungated_experts_and_their_gradients_stay_on_their_shards(rng, mesh, activation):
    (x, _, down, *routes, bias, down_bias), specs = moe_arrays(rng, "mxfp4"), moe_specs(None, "data", "model")
    up = jbs.prepare(jbs.quantize(host_normal(rng, 4, 32, 128) / 6, "mxfp4", axis=1))
    policy = jax.checkpoint_policies.dots_saveable
    total = jax.checkpoint(lambda *arrays: (moe(*arrays, activation=activation) ** 2).sum(), policy=policy)
    run = check(mesh, jax.value_and_grad(total), (x, up, down, *routes, bias[:, ::2], down_bias), specs, None)
    assert set(run.collectives) == {"all-reduce"}


def test_moe_with_an_activation_that_needs_whole_rows(rng, mesh):
    function = functools.partial(moe, activation=lambda y: jax.nn.softmax(y)[:, ::2])
    check(mesh, function, moe_arrays(rng, "mxfp4"), moe_specs("data", experts="model"), None)


def test_moe_over_a_manual_hidden_axis(rng):
    mesh, specs, arrays = meshes.make("auto"), moe_specs("data", hidden="model"), moe_arrays(rng, "mxfp4")
    placed = meshes.put(mesh, arrays, specs)
    in_specs = tuple(map(jbs.partition_specs, placed, specs))
    mapped = jax.shard_map(functools.partial(moe, axis_name="model"), mesh=mesh, in_specs=in_specs, out_specs=P("data"))

    def with_gradients(function):
        return jax.value_and_grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 4, 5, 6))

    meshes.assert_as_on_one_device(jax.jit(with_gradients(mapped))(*placed), with_gradients(moe), arrays)


@pytest.mark.parametrize(("heads", "kv_heads", "kv_axis"), [(8, 4, "model"), (8, 2, None), (12, 3, None)])
def test_attention(rng, mesh, heads, kv_heads, kv_axis):
    def attend(query, key, value, sinks, lengths):
        return jbs.dot_product_attention(query, key, value, is_causal=True, sinks=sinks, key_value_seq_lengths=lengths)

    rows = [jbs.quantize(host_normal(rng, 2, 9, kv_heads, 32), "nvfp4", tensor_scale="row") for _ in range(2)]
    arrays = (host_normal(rng, 2, 9, heads, 32), *rows, host_normal(rng, heads), np.array([9, 4], np.int32))
    specs = (P("data", None, "model"), *[P("data", None, kv_axis)] * 2, P("model"), P("data"))
    check(mesh, attend, arrays, specs, {})


def test_attention_gradients_sum_over_the_shards_that_share_keys(rng, mesh):
    gradients = jax.grad(lambda *x: (jbs.dot_product_attention(*x, is_causal=True) ** 2).sum(), (0, 1, 2))
    arrays = [host_normal(rng, 2, 5, heads, 8) for heads in (8, 2, 2)]
    specs = (P("data", None, "model"), P("data"), P("data"))
    run = check(mesh, gradients, arrays, specs, None, out_shardings=tuple(NamedSharding(mesh, spec) for spec in specs))
    assert set(run.collectives) == {"all-reduce"}


def test_a_sharded_gradient_runs_the_forward_pass_once(rng, mesh):
    gradient = jax.grad(lambda x: (jbs.dot_product_attention(x, x, x) ** 2).sum())
    x = jax.device_put(host_normal(rng, 2, 5, 8, 8), NamedSharding(mesh, P("data", None, "model")))
    assert [report.op for report in jbs.explain(gradient, x)] == ["attention", "attention_backward"]


def decode(cache, query, key):
    cache = cache.append(key, -key)
    return cache.attend(query), cache


@pytest.mark.parametrize(
    ("options", "batch"), [({"window": 4}, "data"), ({"page_size": 2}, None)], ids=["ring", "paged"]
)
def test_the_cache(rng, mesh, options, batch):
    cache, spec = jbs.KVCache.create(2, 8, 4, 32, "nvfp4", **options), P(batch, None, "model")
    run = check(mesh, decode, (cache, host_normal(rng, 2, 3, 8, 32), host_normal(rng, 2, 3, 4, 32)), [spec] * 3, {})
    expected = jbs.partition_specs(cache, NamedSharding(mesh, spec))
    for leaf, sharding in zip(jax.tree.leaves(run.result[1]), jax.tree.leaves(expected), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


def test_a_pool_of_pages_is_written_by_every_shard_of_the_batch(rng, mesh):
    cache = jbs.KVCache.create(2, 8, 4, 32, None, page_size=2)
    arrays = (cache, host_normal(rng, 2, 3, 8, 32), host_normal(rng, 2, 3, 4, 32))
    check(mesh, decode, arrays, [P("data", None, "model")] * 3, None)


def test_the_cache_in_shard_map(rng):
    mesh, spec = meshes.make("auto"), P("data", None, "model")
    arrays = (jbs.KVCache.create(2, 8, 4, 32, "fp8_row"), host_normal(rng, 2, 3, 8, 32), host_normal(rng, 2, 3, 4, 32))
    specs = jbs.partition_specs(arrays[0], spec)
    mapped = jax.shard_map(decode, mesh=mesh, in_specs=(specs, spec, spec), out_specs=(spec, specs))
    meshes.assert_as_on_one_device(jax.jit(mapped)(*meshes.put(mesh, arrays, [spec] * 3)), decode, arrays)
    with pytest.raises(ValueError, match="by batch and kv_heads only"):
        jbs.partition_specs(arrays[0], P(None, "data"))


def scattered(w, **options):
    """Returns a `shard_map` of `matmul_reduce_scatter` with a bias and an epilogue, and its operands' specs."""

    def shard(x, w, bias, residual):
        return jbs.matmul_reduce_scatter(x, w, "model", bias=bias, epilogue=lambda y: y * y + residual, **options)

    specs = (P(None, "model"), P("model"), P(), P("model"))
    in_specs = (specs[0], jbs.partition_specs(w, specs[1]), *specs[2:])
    return jax.shard_map(shard, mesh=meshes.make("auto"), in_specs=in_specs, out_specs=P("model")), specs


@pytest.mark.parametrize(("m", "hops"), [(8, 3), (1028, 6)], ids=["one ring", "two rings"])
def test_matmul_reduce_scatter(rng, m, hops):
    x, w = host_normal(rng, m, 256), jbs.prepare(random_weight(rng, "mxfp4", 256, 24))
    bias, residual = host_normal(rng, 24), host_normal(rng, m, 24)
    mapped, specs = scattered(w, precision="highest")
    run = meshes.run(meshes.make("auto"), mapped, (x, w, bias, residual), specs)
    matmul = oracle.Product(x, w, bias)
    bound = 2 * matmul.bound * (np.abs(matmul.exact) + matmul.bound) + 2**-22 * (matmul.exact**2 + np.abs(residual))
    assert (np.abs(oracle.values(run.result) - (matmul.exact**2 + residual)) <= bound).all()
    assert run.collectives == {"collective-permute": ["f32"] * hops}


def test_matmul_reduce_scatter_trains(rng):
    def whole(x, w, bias, residual):
        return (x @ w + bias[None]) ** 2 + residual

    def gradients(function):
        return jax.grad(lambda *arrays: function(*arrays).sum(), (0, 1, 2, 3))

    arrays = [rng.integers(-1, 2, shape).astype(np.float32) for shape in ((8, 16), (16, 4), (4,), (8, 4))]
    mapped, _ = scattered(arrays[1], recipe="mxfp8")
    meshes.assert_as_on_one_device(jax.jit(gradients(mapped))(*arrays), gradients(whole), arrays)


def test_matmul_reduce_scatter_of_a_quantized_x_under_pmap(rng):
    x, w = random_operands(rng, "fp8_128x128", "fp8_128x128", (2, 6, 40), (2, 40, 8))
    function = functools.partial(jbs.matmul_reduce_scatter, axis_name="k", precision="highest", out_dtype=jnp.float32)
    result = jax.pmap(function, "k", devices=jax.devices("cpu")[:2])(x, w)
    oracle.assert_product(np.asarray(result).reshape(6, 8), np.hstack(oracle.values(x)), np.vstack(oracle.values(w)))
    with pytest.raises(ValueError, match="a multiple of the 2 devices"):
        jax.vmap(function, axis_name="k")(x[:, :5], w)


@pytest.mark.nvrtc
def test_each_hop_is_added_inside_a_kernel(rng):
    w = jbs.prepare(random_weight(rng, "mxfp4", 256, 64))
    arrays = (host_normal(rng, 8, 256), w, host_normal(rng, 64), host_normal(rng, 8, 64))
    reports = jbs.explain(scattered(w)[0], *arrays, target="sm90")
    assert ["add" in report.fused for report in reports] == [False, True, True, True]
    assert not any(report.outside for report in reports)
