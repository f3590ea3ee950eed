"""Matmuls and quantization on eight CPU devices give one device's results, with the fewest collectives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import meshes
from support.meshes import check
from support.operands import host_normal, random_weight
from support.oracles import oracle

BOTH = ("data", "model")


pytestmark = pytest.mark.usefixtures("on_cpu")


def prepared_weight(rng, format, *shape):
    return jbs.prepare(random_weight(rng, format, *shape))


def layer(x, w, bias, residual):
    def epilogue(y):
        rows, columns = (jnp.arange(size, dtype=y.dtype) for size in residual.shape[-2:])
        return jbs.swiglu(y / 16) + residual + jnp.expand_dims(rows[:, None] - columns[None], range(y.ndim - 2))

    return jbs.matmul(x, w, bias=bias, epilogue=epilogue)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_spec", "counts"),
    [
        (P(None, BOTH), P(), P(None, BOTH), {}),
        (P("data"), P(None, "model"), P("data", None, "model"), {}),
        (P("data", None, "model"), P("model"), P("data"), {"all-reduce": 1}),
        (P(), P("model", "data"), P(None, None, "data"), {"all-reduce": 1}),
    ],
    ids=["M", "batch and N", "batch and K", "K and N"],
)
def test_matmul(rng, mesh, x_spec, w_spec, out_spec, counts):
    """Shards of 96 by 40 are whole blocks, but not whole tiles."""
    x, w = host_normal(rng, 2, 8, 384), prepared_weight(rng, "nvfp4", 384, 160)
    arrays = (x, w, host_normal(rng, 160), host_normal(rng, 2, 8, 80))
    run = check(mesh, layer, arrays, (x_spec, w_spec, P(*w_spec[1:]), out_spec), counts)
    assert run.result.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), 3)
    assert set(run.collectives.get("all-reduce", [])) <= {"f32"}


def test_mixed_axes_and_vmap(rng):
    arrays = (host_normal(rng, 2, 8, 128), random_weight(rng, "mxfp4", 2, 128, 64))
    specs = (P("data"), P("data", None, "model"))
    check(meshes.make("mixed"), jax.vmap(jbs.matmul), arrays, specs, {})


@pytest.mark.parametrize("w_spec", [P("data"), P(None, "data")], ids=["K", "N"])
def test_fsdp_gathers_the_weight_packed_in_both_passes(rng, mesh, w_spec):
    def step(x, w):
        return jax.value_and_grad(lambda x: (jbs.matmul(x, w) ** 2).sum())(x)[1]

    arrays = (host_normal(rng, 512, 128), random_weight(rng, "mxfp4", 128, 128))
    run = check(mesh, step, arrays, (P("data"), w_spec), None)
    assert {name: set(dtypes) for name, dtypes in run.collectives.items()} == {"all-gather": {"u8"}}


def test_k_shards_are_reduced_in_float32_before_one_epilogue(mesh):
    """Rounding each shard's sum, or adding the bias four times, would lose the ones."""
    x = np.zeros((8, 128), jnp.bfloat16)
    x[:, 0], x[:, 1], x[:, 64] = 4096, 1, -4096
    arrays = (x, jbs.quantize(jnp.ones((128, 64)), "mxfp8", axis=0), jnp.ones(64))

    def function(x, w, bias):
        return jbs.matmul(x, w, bias=bias, epilogue=lambda y: y * y, out_format="mxfp4")

    run = meshes.run(mesh, function, arrays, (P(None, "model"), P("model"), P()))
    np.testing.assert_array_equal(oracle.values(run.result), np.full((8, 64), 4))
    assert run.collectives == {"all-reduce": ["f32"]}


def test_partial_sums_are_reduce_scattered_to_the_out_sharding(rng, mesh):
    is_explicit, spec = AxisType.Explicit in mesh.axis_types, P("model")

    def function(x, w, out_sharding=None):
        return jbs.matmul(x, w, epilogue=lambda y: y + jnp.arange(8.0)[:, None], out_sharding=out_sharding)

    arrays = (host_normal(rng, 8, 256), prepared_weight(rng, "mxfp4", 256, 24))
    sharded = functools.partial(function, out_sharding=spec if is_explicit else None)
    run = meshes.run(mesh, sharded, arrays, (P(None, "model"), P("model")), out_shardings=NamedSharding(mesh, spec))
    meshes.assert_as_on_one_device(run.result, function, arrays)
    assert run.collectives == {"reduce-scatter": ["f32"]}


@pytest.mark.parametrize(
    ("options", "specs"),
    [
        ({"out_format": "mxfp4"}, (P(), P(None, "model"))),
        ({"epilogue": lambda y: jbs.swiglu(y / 16).mT}, (P("data"), P(None, "model"))),
        ({"input_format": "fp8_1x128"}, (P(None, "model"), P("model"))),
        ({"input_format": "fp8_row"}, (P(None, "model"), P("model"))),
        ({"input_format": "nvfp4"}, (P("data", "model"), P("model"))),
    ],
    ids=["a result's block", "a pair", "a block of x", "a row's scale", "a tensor scale"],
)
def test_a_shard_boundary_inside_a_block_or_a_pair_gives_the_right_result(rng, options, specs):
    arrays = (host_normal(rng, 4, 128), random_weight(rng, "mxfp4", 128, 44))
    check(meshes.make("auto"), functools.partial(jbs.matmul, **options), arrays, specs, None)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "counts"),
    [
        (P(BOTH), P(), {}),
        (P("data"), P(None, None, "model"), {}),
        (P("data"), P("model"), {"all-reduce": 1}),
        (P(None, "data"), P("model", "data"), {"all-reduce": 1}),
    ],
    ids=["M", "M and N", "M and E", "E and K"],
)
def test_ragged_dot(rng, mesh, x_spec, w_spec, counts):
    def function(x, w, bias, sizes):
        return jbs.ragged_dot(x, w, sizes, group_offset=1, bias=bias, epilogue=lambda y: jbs.swiglu(y / 16) + 1)

    x, w, bias = host_normal(rng, 40, 64), prepared_weight(rng, "mxfp4", 4, 64, 32), host_normal(rng, 4, 32)
    experts, _, n = (*w_spec, None, None, None)[:3]
    check(mesh, function, (x, w, bias, np.array([3, 9, 0, 20, 4])), (x_spec, w_spec, P(experts, n), P()), counts)


def training_step(forward, x, w, bias):
    return jax.grad(lambda *x: (forward(*x) ** 2).sum(), (0, 1, 2))(x, w, bias)


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "moved"),
    [
        (P("data"), P(None, "model"), {"all-reduce": {"f32"}}),
        (P("data"), P("data"), {"all-gather": {"u8"}, "reduce-scatter": {"f32"}, "all-reduce": {"f32"}}),
    ],
    ids=["tensor parallel", "FSDP"],
)
def test_a_recipe(rng, mesh, x_spec, w_spec, moved):
    def forward(x, w, bias):
        return jbs.matmul(x, w, bias=bias, epilogue=lambda y: 2 * y, recipe="mxfp8")

    # Small integers, so that no rounding depends on the order of a sum.
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 256, 64), (64, 128), (128,))]
    specs = (x_spec, w_spec, P(*w_spec[1:]))
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    run = check(mesh, functools.partial(training_step, forward), arrays, specs, None, out_shardings=shardings)
    assert {name: set(dtypes) for name, dtypes in run.collectives.items()} == moved


@pytest.mark.parametrize("w_spec", [P("model"), P(None, "model")], ids=["K", "N"])
def test_a_recipes_blocks_stay_whole_where_the_mesh_shows_only_after_tracing(rng, w_spec):
    x, w = host_normal(rng, 8, 256), host_normal(rng, 256, 256)
    traced = jax.make_jaxpr(functools.partial(jbs.matmul, recipe="fp8"))(x, w)
    check(meshes.make("auto"), functools.partial(jax.core.eval_jaxpr, traced.jaxpr, ()), (x, w), (P(), w_spec), None)


def test_gradients_of_a_sharded_batch_of_weights(rng, mesh):
    def forward(x, w, bias):
        return jbs.matmul(x, w, bias=bias)

    arrays = (host_normal(rng, 2, 1, 3, 8), host_normal(rng, 4, 8, 5), host_normal(rng, 5))
    specs = (P("data"), P("model"), P())
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    run = check(mesh, functools.partial(training_step, forward), arrays, specs, None, out_shardings=shardings)
    assert set(run.collectives) == {"all-reduce"}


def test_ragged_gradients(rng, mesh):
    def forward(x, w, bias):
        return jbs.ragged_dot(x, w, [7, 0, 20, 9], bias=bias, epilogue=jnp.tanh)

    arrays = (host_normal(rng, 40, 16) / 4, host_normal(rng, 4, 16, 8), host_normal(rng, 4, 8))
    specs = (P("data"), P("model"), P("model"))
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    run = check(mesh, functools.partial(training_step, forward), arrays, specs, None, out_shardings=shardings)
    assert set(run.collectives) == {"all-reduce"}


def test_apply_epilogue(rng, mesh):
    def function(y):
        return jbs.apply_epilogue(lambda y: jbs.swiglu(y) + jnp.arange(128.0)[None], y, out_format="mxfp8")

    check(mesh, function, [host_normal(rng, 4, 256)], [P(*BOTH)], {})


@pytest.mark.parametrize(
    ("format", "options", "counts"),
    [
        ("mxfp6", {"axis": 0, "key": jax.random.key(1)}, {}),
        ("fp8_128x128", {}, {}),
        ("fp8_row", {"axis": 0}, {"all-reduce": 1}),
        ("nvfp4", {}, {"all-reduce": 1}),
        ("nvfp4", {"tensor_scale": "row"}, {"all-reduce": 1}),
    ],
)
def test_quantize_and_dequantize_give_one_device_s_bytes(rng, mesh, format, options, counts):
    def function(x):
        q = jbs.quantize(x, format, **options)
        return q, jbs.dequantize(q)

    x = host_normal(rng, 256, 512)
    x[3, 5], x[:, :128], x[9] = np.inf, 0, 0
    run, (q, values) = meshes.run(mesh, function, [x], [P(*BOTH)]), jax.jit(function)(x)
    oracle.assert_same_bytes(run.result[0], q)
    np.testing.assert_array_equal(run.result[1], values)
    assert run.counts == counts


@pytest.mark.parametrize(("format", "input_format"), [("mxfp4", "mxfp8"), ("mxfp8_e5m2", None), ("nvfp4", None)])
def test_prepare_pads_each_shard_on_its_own(rng, mesh, format, input_format):
    packed, sharding = random_weight(rng, format, 384, 10), NamedSharding(mesh, P("model", "data"))
    prepare = functools.partial(jbs.prepare, input_format=input_format, target="sm90")
    w = prepare(jbs.device_put(packed, sharding))
    assert (w.shape, w.nbytes) == (packed.shape, jbs.device_put(prepare(packed), sharding).nbytes)
    assert {shard.data.shape[:2] for shard in jax.tree.leaves(w)[0].addressable_shards} == {(1, 2)}
    oracle.assert_same_bytes(w, packed)
    x = host_normal(rng, 3, 384)
    oracle.assert_product(jbs.matmul(x, jax.device_get(w)), x, packed, is_tight=False)


def test_a_shard_has_its_own_shape_in_shard_map(rng):
    mesh, x, packed = meshes.make("auto"), host_normal(rng, 4, 384), random_weight(rng, "mxfp4", 384, 10)
    w = jbs.device_put(jbs.prepare(packed), NamedSharding(mesh, P("model", "data")))

    def shard(x, w):
        assert w.shape == (96, 5)
        return jbs.matmul(x, w, precision="highest")

    specs = (P(None, "model"), jbs.partition_specs(w, P("model", "data")))
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P(None, "data"))
    oracle.assert_product(jax.jit(mapped(lambda *x: jax.lax.psum(shard(*x), "model")))(x, w), x, packed)
    with pytest.raises(ValueError, match="out_specs"):
        jax.jit(mapped(shard))(x, w)


@pytest.mark.parametrize(("manual", "other"), [BOTH, BOTH[::-1]])
def test_in_a_partly_manual_shard_map(rng, mesh, manual, other):
    def forward(x, w):
        return jbs.matmul(x, w, bias=jnp.ones(256))

    arrays = (host_normal(rng, 4, 256), prepared_weight(rng, "mxfp4", 256, 256))
    mapped = jax.shard_map(forward, mesh=mesh, in_specs=(P(manual), P()), out_specs=P(manual), axis_names={manual})
    run = meshes.run(mesh, mapped, arrays, (P(manual, other), P(other)))
    meshes.assert_as_on_one_device(run.result, forward, arrays)
    jax_gathers = AxisType.Explicit in mesh.axis_types and jax.__version_info__ < (0, 11)  # as it enters the shard_map
    assert run.counts == {"all-reduce": 1} or jax_gathers


def test_gradients_in_shard_map(rng):
    def forward(x, w, gain):
        return jbs.matmul(x, w, epilogue=lambda y: y * gain, recipe="mxfp8")

    mesh = meshes.make("auto")
    mapped = jax.shard_map(forward, mesh=mesh, in_specs=(P("data"), P(None, "model"), P()), out_specs=P(*BOTH))
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in ((64, 32), (32, 128), (1, 1))]
    result = jax.jit(functools.partial(training_step, mapped))(*arrays)
    meshes.assert_as_on_one_device(result, functools.partial(training_step, forward), arrays)


def test_shards_round_differently():
    mesh, x = meshes.make("auto"), jnp.tile(jnp.array([6.0, *[2.4] * 15]), (8, 8))

    def shard(x, key):
        layer = functools.partial(jbs.matmul, w=jnp.eye(128), recipe="nvfp4", key=key)
        return jbs.fake_quantize(x, "nvfp4", key=key), *jax.vjp(layer, x)[1](x)

    mapped = jax.shard_map(shard, mesh=mesh, in_specs=(P(BOTH), P()), out_specs=P(BOTH))
    for rows in jax.jit(mapped)(x, jax.random.key(0)):
        assert len(np.unique(rows, axis=0)) == 8


@pytest.mark.parametrize("prepared", [False, True])
def test_a_shard_boundary_inside_a_block_is_an_error_that_says_how_to_pad(prepared):
    sharding, w = NamedSharding(meshes.make("auto"), P("model")), jbs.quantize(jnp.ones((2880, 8)), "mxfp4", axis=0)
    w = jbs.prepare(w) if prepared else w
    with pytest.raises(ValueError, match=r"pad\(q, \(2944, 8\)\)"):
        jbs.device_put(w, sharding)
    padded = jbs.device_put(jbs.pad(w, (2944, 8)), sharding)
    np.testing.assert_array_equal(jbs.matmul(jnp.ones((1, 2944)), padded), np.full((1, 8), 2880))


def test_leaves_sharded_by_hand_are_refused(rng):
    w, mesh = random_weight(rng, "mxfp4", 100, 8), meshes.make("auto")
    with pytest.raises(ValueError, match="pad it so that each shard has a multiple of 32"):
        jax.shard_map(jbs.dequantize, mesh=mesh, in_specs=P(None, "data"), out_specs=P("data"))(w)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, mesh: jbs.partition_specs(w, NamedSharding(mesh, P("model"))), ValueError, "with device_put"),
        (lambda w, mesh: jbs.partition_specs(w, P(None, None, None)), ValueError, "more entries"),
        (lambda w, mesh: jbs.partition_specs(w, "model"), TypeError, "PartitionSpec"),
        (lambda w, mesh: jbs.matmul(jnp.ones(128), w, out_sharding=P("model")), ValueError, "with_sharding_constraint"),
        (lambda w, mesh: jbs.matmul(jnp.ones(128), w, out_sharding="model"), TypeError, "PartitionSpec"),
    ],
)
def test_errors(rng, call, error, message):
    with pytest.raises(error, match=message):
        call(prepared_weight(rng, "mxfp4", 128, 8), meshes.make("auto"))


@pytest.mark.parametrize(
    "w_spec",
    [
        P("model"),
        pytest.param(P(None, "model"), marks=pytest.mark.slow),
        pytest.param(P(None, None, "model"), marks=pytest.mark.slow),
    ],
    ids=["experts", "k", "n"],
)
def test_the_dgrad_of_frozen_experts(rng, mesh, w_spec):
    gradient = jax.grad(lambda x, w: jbs.ragged_dot(x, w, [7, 0, 20, 9], epilogue=jnp.square).sum())
    arrays = (host_normal(rng, 40, 256), prepared_weight(rng, "mxfp4", 4, 256, 256))
    check(mesh, gradient, arrays, (P("data"), w_spec), None, tolerance=1e-4)
