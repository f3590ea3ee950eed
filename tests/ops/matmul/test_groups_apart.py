"""Tests that rows in no group reach no derivative, and that no expert's values reach another's result or gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import meshes
from support.cases import pairwise
from support.derivatives import NESTINGS, assert_agrees, gradients, plain_moe
from support.operands import host_normal, random_weight
from support.oracles import oracle

# With these group sizes and a group_offset of one, rows 2 to 6 of the eight belong to local experts.
SIZES, KEPT = np.array([2, 3, 2]), slice(2, 7)


def normalized(gain, y):
    """Scales each row to the length `gain`. Neither the result nor its derivatives are finite where a row is zero."""
    return gain * y / jnp.linalg.norm(y, axis=-1, keepdims=True)


@jax.custom_jvp
def scaled_log(gain, y):
    return gain * jnp.log(y * y)


scaled_log.defjvp(lambda primals, tangents: jax.jvp(scaled_log.fun, primals, tangents))

# Each epilogue takes a scalar that all rows share, an operand with M rows, and the matmul's result.
EPILOGUES = {
    "fused": lambda gain, r, y: gain * jnp.log(y * y) * r,
    "fused, with its own rule": lambda gain, r, y: scaled_log(gain, y + r),
    "unfused": lambda gain, r, y: normalized(gain, y) + r,
    "adapter": lambda gain, r, y: y + jnp.tanh(r @ (gain * np.eye(8, dtype=np.float32))),
    "folded heads": lambda gain, r, y: normalized(gain, (y * r).reshape(-1, 4)).reshape(y.shape),
    "transposed": lambda gain, r, y: (gain / y.T * r.T / jnp.abs(y.T).sum(0, keepdims=True)).T,
    "gathered": lambda gain, r, y: (
        jnp.take_along_axis(normalized(gain, y)[:, np.arange(8) // 2], r.argsort(), -1) * gain
    ),
    "checkpoint": lambda gain, r, y: jax.checkpoint(lambda y: normalized(gain, y) * r)(y),
    "cond": lambda gain, r, y: lax.cond(gain > 0, lambda: normalized(gain, y * r), lambda: y),
    "loop": lambda gain, r, y: lax.fori_loop(0, 2, lambda _, z: normalized(gain, z * r), y),
    "map": lambda gain, r, y: lax.map(functools.partial(normalized, gain), y * r),
    "summed over rows": lambda gain, r, y: normalized(gain, y * r).sum(0),
}


def layers(epilogue):
    """Returns a layer that uses `ragged_dot`, and one in plain JAX that computes only the rows that are kept."""

    def ours(x, w, gain, r):
        return jbs.ragged_dot(x, w, SIZES, group_offset=1, epilogue=functools.partial(epilogue, gain, r))

    def plain(x, w, gain, r):
        y = epilogue(gain, r[KEPT], jnp.einsum("mk,mkn->mn", x[KEPT], w[np.array([0, 0, 0, 1, 1])]))
        return jnp.zeros_like(r).at[KEPT].set(y) if y.ndim == 2 else y

    return ours, plain


def operands_with_nan_rows(rng):
    x, r = np.full((2, 8, 8), np.nan, np.float32)
    x[KEPT], r[KEPT] = host_normal(rng, 2, 5, 8)
    return x, host_normal(rng, 2, 8, 8), np.float32(1.5), r


@pytest.mark.parametrize("name", EPILOGUES)
def test_rows_in_no_group_reach_no_gradient(rng, name):
    assert_agrees(gradients(0, 1, 2, 3), *layers(EPILOGUES[name]), *operands_with_nan_rows(rng), tolerance=1e-4)


@pytest.mark.parametrize(
    "transform",
    [NESTINGS["jvp"], NESTINGS["vmap over w of grad"], gradients(2), lambda f: gradients(2)(gradients(1)(f))],
    ids=["jvp", "vmap of grad", "the shared scalar alone", "grad of grad"],
)
def test_rows_in_no_group_under_transformations(rng, transform):
    assert_agrees(
        transform,
        *layers(lambda gain, r, y: normalized(gain, gain * y / r)),
        *operands_with_nan_rows(rng),
        tolerance=1e-4,
    )


@pytest.mark.parametrize(("rows", "size"), [(1, 0), (1, 1), (4, 0), (4, 3)])
def test_few_rows_or_none_in_a_group(rng, implementation, rows, size):
    x, w = host_normal(rng, rows, 32), jbs.quantize(host_normal(rng, 1, 32, 8), "mxfp4", axis=1)

    def total(gain):
        epilogue = functools.partial(normalized, gain)
        return (jbs.ragged_dot(x, w, [size], epilogue=epilogue, implementation=implementation) ** 2).sum()

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(total))(1.0), (size, 2 * size), rtol=1e-5)


def test_sharded_rows_in_no_group(rng, mesh):
    function = gradients(1, 2)(lambda *arrays: layers(EPILOGUES["unfused"])[0](*arrays).sum(0))
    meshes.check(mesh, function, operands_with_nan_rows(rng), [P("data"), P(), P(), P("data")], None)


def test_experts_in_shard_map_skip_each_others_rows(rng):
    def total(gain, x, w):
        epilogue = functools.partial(normalized, gain)
        y = jbs.ragged_dot(x, w, [3, 0], group_offset=lax.axis_index("experts"), epilogue=epilogue)
        return lax.psum((y**2).sum(), "experts")

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "experts")
    sharded = jax.shard_map(total, mesh=mesh, in_specs=(P(), P(), P("experts")), out_specs=P())
    assert jax.jit(jax.grad(sharded))(1.0, host_normal(rng, 4, 8), host_normal(rng, 2, 8, 8)) == pytest.approx(6)


def test_an_epilogue_that_mixes_rows_sees_zeros_in_the_others(rng):
    def mix(gain, y):
        return jax.nn.softmax(gain * jnp.roll(y, 1, 0), axis=0) + jnp.cumsum(y, 0)[::-1] * gain

    def plain(x, w, gain, r):
        return jnp.zeros_like(r).at[KEPT].set(mix(gain, layers(lambda gain, r, y: y)[1](x, w, gain, r))[KEPT])

    assert_agrees(gradients(0, 1, 2), layers(lambda gain, r, y: mix(gain, y))[0], plain, *operands_with_nan_rows(rng))


@pytest.mark.parametrize("is_pair", [False, True], ids=["interleaved", "pair"])
def test_choices_of_no_local_expert_reach_no_gradient(rng, is_pair):
    def activation(gain, y):
        return normalized(gain, y[:, ::2] * y[:, 1::2])

    def ours(x, gate_up, down, weights, gain, ids):
        gate_up = (gate_up[..., ::2], gate_up[..., 1::2]) if is_pair else gate_up
        return jbs.moe(x, gate_up, down, ids, weights, activation=functools.partial(activation, gain))

    def plain(x, gate_up, down, weights, gain, ids):
        biases = (jnp.zeros_like(w[:, 0]) for w in (gate_up, down))
        return plain_moe(functools.partial(activation, gain), x.at[0].set(1), gate_up, down, weights, *biases, ids)

    x, ids = host_normal(rng, 4, 8), np.array([[-1, 2], [0, 5], [1, 0], [2, 1]])
    x[0] = np.nan
    arrays = (x, host_normal(rng, 2, 8, 12), host_normal(rng, 2, 6, 8), host_normal(rng, 4, 2), np.float32(1.5), ids)
    assert_agrees(gradients(0, 1, 2, 3, 4), ours, plain, *arrays)


def test_groups_share_no_scale_of_x(rng, implementation):
    x, w = host_normal(rng, 8, 128), random_weight(rng, "fp8_128x128", 2, 128, 8)
    x[:3] *= 2.0**30
    x[7] = np.nan
    result = jbs.ragged_dot(x, w, [3, 4], input_format="fp8_128x128", implementation=implementation)
    oracle.RaggedProduct(jbs.quantize(x, "fp8_1x128"), w, [3, 4], is_tight=False).assert_is(result)


def test_a_recipes_square_blocks_span_no_groups(rng):
    x, w = host_normal(rng, 8, 128), host_normal(rng, 2, 128, 8)
    x[:3] *= 2.0**30
    result = jbs.ragged_dot(x, w, [3, 5], recipe=jbs.Recipe(*["fp8_128x128"] * 3))
    operands = jbs.quantize(x, "fp8_1x128"), jbs.quantize(w, "fp8_128x128", axis=1)
    oracle.RaggedProduct(*operands, [3, 5], is_tight=False).assert_is(result)


@jax.jit
def pulled_back(x, w, bias, cotangent):
    y, pull_back = jax.vjp(lambda x, w, b: jbs.ragged_dot(x, w, [3, 4], bias=b, epilogue=jnp.square), x, w, bias)
    return y, *pull_back(cotangent)


@pairwise(spoiled=["x", "w", "bias", "cotangent"], value=[np.nan, np.inf], dtype=[jnp.bfloat16, jnp.float32])
def test_one_experts_values_reach_no_other(rng, spoiled, value, dtype):
    shapes = {"x": (7, 8), "w": (2, 8, 4), "bias": (2, 4), "cotangent": (7, 4)}
    arrays = {name: host_normal(rng, *shape, dtype=dtype) for name, shape in shapes.items()}
    clean = pulled_back(**arrays)
    arrays[spoiled].flat[0] = value
    results = pulled_back(**arrays)
    for result, expected, second_expert in zip(results, clean, (3, 3, 1, 1), strict=True):
        np.testing.assert_array_equal(oracle.values(result)[second_expert:], oracle.values(expected)[second_expert:])
    assert not np.isfinite(oracle.values(results[2])[0]).all()
