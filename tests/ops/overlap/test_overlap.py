"""`overlap` changes no value and no transformation, and on an NVIDIA GPU it makes one call of a run of operations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from support import decoder_layers
from support.operands import abstract, abstract_weight, normal

W = abstract_weight("mxfp4", 64, 64, target="sm90")
MESH = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))


@pytest.fixture
def lowered(monkeypatch):
    """Returns a function that lowers another for Hopper, without compiling its kernels, and lists its custom calls."""
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")

    def lowered(function, *arguments):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        return [line for line in text.splitlines() if "custom_call @jax_blockscale" in line]

    return lowered


def chain(x, w, between=lambda y: y):
    return jbs.matmul(between(jbs.matmul(x, w)), w, epilogue=jnp.negative)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("between", "rows", "calls"),
    [
        (lambda y: y.reshape(2, 1, -1), 2, [0, 0]),
        (lambda y: jnp.tanh(y) + jnp.cumsum(jnp.ones_like(y), axis=1), 2, [0, 0]),  # XLA's part moves ahead
        (lambda y: jnp.cumsum(y, axis=1), 2, [0, 1]),
        (lambda y: y / y.sum(axis=0, keepdims=True), 2, [0, 1]),
        (lambda y: y[1:], 2, [0, 1]),
        (jax.lax.optimization_barrier, 2, [0, 1]),
        (jnp.tanh, 65, [None, None]),
    ],
)
def test_what_ends_a_run(lowered, between, rows, calls):
    function, x = jbs.overlap(functools.partial(chain, between=between)), abstract(rows, 64)
    assert [report.config.get("call") for report in jbs.explain(function, x, W, target="sm90")] == calls
    assert len(lowered(function, x, W)) == (1 if calls == [0, 0] else 2)


@pytest.mark.nvrtc
@pytest.mark.parametrize("batch", [1, 16])
def test_whole_layers_are_one_call(lowered, rng, batch):
    layers = jax.eval_shape(lambda: decoder_layers.random_layers(rng, 2, "sm90"))
    options = {"format": "nvfp4", "conditioning": jbs.KeyConditioning()}
    caches = [jax.eval_shape(lambda: decoder_layers.filled_cache(rng, batch, 2048, **options))] * 2
    h = abstract(batch, 1, decoder_layers.WIDTH, dtype=jnp.float32)
    assert len(lowered(jbs.overlap(decoder_layers.step), layers, h, caches)) == 1


@pytest.mark.nvrtc
def test_a_run_ends_before_it_would_have_a_cache_copied(lowered):
    def attend_and_append(cache, row):
        return cache.attend(row), cache.append(row, row).append(row, row)

    cache = jax.eval_shape(lambda: jbs.KVCache.create(1, 64, 1, 64, None))
    assert len(lowered(jbs.overlap(attend_and_append), cache, abstract(1, 1, 1, 64))) == 3


@pytest.mark.nvrtc
def test_a_run_does_not_read_the_cache_that_it_has_overwritten(lowered):
    def append_and_attend_to_the_old(cache, row):
        return cache.append(row, row), cache.attend(row)

    cache = jax.eval_shape(lambda: jbs.KVCache.create(1, 64, 1, 64, None))
    assert len(lowered(jbs.overlap(append_and_attend_to_the_old), cache, abstract(1, 1, 1, 64))) == 2


@pytest.mark.nvrtc
def test_a_run_holds_a_bounded_number_of_bytes(lowered):
    wide = abstract_weight("mxfp4", 64, 1 << 19, target="sm90")  # each result has 32 MiB
    function = jbs.overlap(lambda xs, w: [jbs.matmul(x, w) for x in xs])
    assert len(lowered(function, [abstract(32, 64)] * 5, wide)) == 3


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: lambda x, w: jax.vmap(jbs.overlap(f), (0, None))(x, w),
        lambda f: jbs.overlap(lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), None), x, length=3)),
        lambda f: jbs.overlap(jax.checkpoint(jax.jit(jbs.overlap(f)))),
        lambda f: jax.shard_map(jbs.overlap(f), mesh=MESH, in_specs=(P("x"), P()), out_specs=P("x")),
        lambda _: jbs.intercept(lambda x, w: jax.nn.softmax(x @ w) @ w),
    ],
    ids=["vmap", "scan", "nested", "shard_map", "intercept"],
)
def test_a_run_is_joined_under_transformations(lowered, transformed):
    assert len(lowered(transformed(functools.partial(chain, between=jnp.tanh)), abstract(2, 64), W)) == 1


@pytest.mark.nvrtc
def test_an_unused_result_is_not_computed(lowered):
    both = jbs.overlap(lambda x, w: (jbs.matmul(x, w), jbs.matmul(x, w, epilogue=jnp.tanh)))
    (call,) = lowered(lambda x, w: both(x, w)[0], abstract(2, 64), W)
    assert "binaries = 1" in call


def test_transformations_give_what_they_do_without_it(rng):
    x, w = normal(rng, 3, 2, 32, dtype=jnp.float32), jbs.quantize(normal(rng, 32, 32), "mxfp4", axis=0)

    def function(x):
        return {"y": chain(x, w), "same": w.to_packed().data, "count": (x > 0).sum(), "none": None}

    def transformed(f):
        def y(x):
            return f(x)["y"]

        centred = jax.vmap(f, axis_name="i", out_axes={"y": 0, "same": None, "count": 0, "none": None})
        return (
            f(x),
            centred(x),
            jax.jvp(y, (x,), (x,)),
            jax.grad(lambda x: y(x).sum())(x),
            jax.linear_transpose(y, x)(x),
        )

    got, expected = (jax.jit(functools.partial(transformed, f))() for f in (jbs.overlap(function), function))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, expected)


def test_named_axes_and_effects_pass_through():
    seen = []

    def function(x):
        jax.debug.callback(seen.append, x)
        return x

    centred = jbs.overlap(lambda x: x - jax.lax.pmean(x, "i") + jax.lax.axis_index("i"))
    np.testing.assert_array_equal(jax.jit(jax.vmap(centred, axis_name="i"))(jnp.array([1.0, 3.0])), [-1, 2])
    jax.jit(jbs.overlap(function))(5.0)
    jax.effects_barrier()
    assert seen == [5]


def test_it_refuses_what_is_no_function():
    with pytest.raises(TypeError, match="fn must be a function"):
        jbs.overlap(1)
