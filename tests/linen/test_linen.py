"""`linen.Dense` agrees with float64 under Linen's transformations, and Flax's own layers take our functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, serialization

import jax_blockscale as jbs
from jax_blockscale.array import storage
from jax_blockscale.linen import Dense
from support import meshes
from support.operands import normal
from support.oracles import attention_oracle, oracle

KEY, RANDOM = jax.random.key(0), linen.initializers.normal(1.0)


def test_a_quantized_kernel_lies_outside_params(rng):
    layer, x = Dense(64, format="mxfp4", bias_init=RANDOM, epilogue=jax.nn.relu), normal(rng, 3, 64)
    variables = layer.init(KEY, x)
    kernel, stock = variables["quantized"]["kernel"], linen.Dense(64, bias_init=RANDOM).init(KEY, x)["params"]
    oracle.assert_same_bytes(kernel, jbs.quantize(stock["kernel"], "mxfp4", axis=0))
    expected = oracle.Product(x, kernel, stock["bias"])
    active, expected.exact = expected.exact > 0, np.maximum(expected.exact, 0) - 1
    expected.assert_is(layer.apply(variables, x, epilogue=lambda y: y - 1))

    gradients = jax.grad(lambda params: layer.apply({**variables, "params": params}, x).sum())(variables["params"])
    np.testing.assert_array_equal(gradients.pop("bias"), active.sum(axis=0))
    assert not gradients
    with pytest.raises(ValueError, match=r"must be nvfp4 \(64, 64\)"):
        Dense(64, format="nvfp4").apply(variables, x)


def test_a_module_is_a_prologue(rng):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return Dense(32, use_bias=False, format="mxfp4")(x, prologue=linen.RMSNorm(scale_init=RANDOM))

    x = normal(rng, 3, 64, dtype=jnp.float32)
    variables = jax.jit(Model().init)(KEY, x)
    normed = linen.RMSNorm().apply({"params": variables["params"]["RMSNorm_0"]}, x)
    kernel = variables["quantized"]["Dense_0"]["kernel"]
    oracle.assert_product(jax.jit(Model().apply)(variables, x), normed, kernel, is_tight=False)


def test_a_recipe_takes_flax_s_parameters_and_a_stream_of_keys(rng):
    x = normal(rng, 32, 64, dtype=jnp.float32)
    variables = linen.Dense(64).init(KEY, x)
    operands = jbs.quantize(x, "mxfp4"), jbs.quantize(variables["params"]["kernel"], "mxfp4", axis=0)
    layer = Dense(64, recipe="mxfp4")
    oracle.assert_product(layer.apply(variables, x, rngs={"rounding": KEY}), *operands, is_tight=False)
    with pytest.raises(Exception, match='needs PRNG for "rounding"'):
        layer.apply(variables, x)


def test_a_trained_kernel_is_never_ignored(rng):
    layer, x = Dense(32, format="mxfp4"), normal(rng, 3, 64)
    trained = linen.Dense(32, bias_init=RANDOM).init(jax.random.key(1), x)
    kernel, bias = jbs.quantize(trained["params"]["kernel"], "mxfp4", axis=0), trained["params"]["bias"]
    for variables in trained, layer.init(KEY, x) | trained:
        oracle.assert_product(jax.jit(layer.apply)(variables, x), x, kernel, bias)
    _, stored = layer.apply(trained, x, mutable="quantized")
    assert storage.is_prepared(stored["quantized"]["kernel"])
    oracle.assert_product(layer.apply(stored | {"params": {"bias": bias}}, x), x, kernel, bias)
    with pytest.raises(ValueError, match=r"must be mxfp4 \(64, 8\)"):
        Dense(8, format="mxfp4").apply(trained, x)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda variables: layer.apply(variables, x).sum())(trained)


def test_a_promote_dtype_that_would_miss_the_kernel_is_refused():
    layer = Dense(8, format="mxfp4", promote_dtype=lambda *arrays, dtype: [2 * array for array in arrays])
    with pytest.raises(ValueError, match="does more than cast the kernel"):
        jax.eval_shape(layer.init, KEY, jnp.ones((1, 64)))


@pytest.mark.parametrize(("format", "names"), [("mxfp4", None), ("nvfp4", (None, "model")), ("fp8_128x128", None)])
def test_serialization(rng, format, names):
    kernel_init = linen.with_partitioning(RANDOM, names) if names else RANDOM
    layer, x = Dense(8, format=format, kernel_init=kernel_init, bias_init=RANDOM), normal(rng, 3, 40)
    variables = layer.init(KEY, x)
    stored = serialization.to_bytes(variables)
    packed = jbs.unprepare(linen.unbox(variables["quantized"]))
    assert serialization.to_bytes(variables["quantized"]) == serialization.to_bytes(packed)
    for target in layer.init(jax.random.key(1), x), jax.eval_shape(layer.init, KEY, x):
        jax.tree.map(np.testing.assert_array_equal, serialization.from_bytes(target, stored), variables)
    y = jax.jit(layer.apply)(serialization.msgpack_restore(stored), x)
    oracle.assert_product(y, x, linen.unbox(variables)["quantized"]["kernel"], variables["params"]["bias"])


def test_serialization_refuses_another_target(rng):
    q = oracle.random_quantized(rng, "mxfp8_e4m3", (4, 64))
    stored = serialization.to_bytes({"w": q})
    for other in oracle.random_quantized(rng, "mxfp8_e5m2", (4, 64)), q[:2], q.T:
        with pytest.raises(ValueError, match="/w was stored as QuantizedArray"):
            serialization.from_bytes({"w": other}, stored)
    with pytest.raises(ValueError, match="/w is no QuantizedArray"):
        serialization.from_bytes({"w": q}, serialization.to_bytes({"w": np.ones((4, 64))}))


def test_scan_and_partitioning(rng, on_cpu):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x, Dense(256, format="nvfp4", kernel_init=linen.with_partitioning(RANDOM, (None, "model")))(x)

    collections, names = {"params": 0, "quantized": 0}, {linen.PARTITION_NAME: "data"}
    model = linen.scan(Block, collections, split_rngs={"params": True}, length=2, metadata_params=names)()
    x, mesh = normal(rng, 3, 64), meshes.make("auto")
    shardings = linen.get_sharding(jax.eval_shape(model.init, KEY, x, None), mesh)
    variables = jax.jit(model.init, out_shardings=shardings)(KEY, x, None)
    kernel = linen.unbox(variables)["quantized"]["Dense_0"]["kernel"]
    expected = jbs.partition_specs(kernel, jax.NamedSharding(mesh, jax.P("data", None, "model")))
    for leaf, sharding in zip(jax.tree.leaves(kernel), jax.tree.leaves(expected), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    oracle.assert_product(jax.jit(model.apply)(variables, x, None)[1], x, kernel)
    restored = serialization.msgpack_restore(serialization.to_bytes(variables))
    oracle.assert_product(jax.jit(model.apply)(restored, x, None)[1], x, kernel)


def test_flax_s_own_attention_takes_our_functions(rng):
    x = normal(rng, 2, 3, 5, 32, dtype=jnp.float32)
    mask, stock = linen.make_causal_mask(x[..., 0]), linen.MultiHeadDotProductAttention(2, precision="highest")
    variables = jax.jit(stock.init)(KEY, x)
    expected = jax.jit(stock.apply)(variables, x, mask=mask)
    ours = stock.clone(attention_fn=jbs.make_attention_fn())
    np.testing.assert_allclose(jax.jit(ours.apply)(variables, x, mask=mask), expected, atol=1e-5)

    dot_general = jbs.make_dot_general("mxfp8")
    rounded = jax.jit(ours.clone(qkv_dot_general=dot_general, out_dot_general=dot_general).apply)(
        variables, x, mask=mask
    )
    assert 0.01 < np.linalg.norm(rounded - expected) / np.linalg.norm(expected) < 0.1
    with pytest.raises(ValueError, match=r"dropout_rate=0\.5"):
        ours.clone(dropout_rate=0.5, deterministic=False).apply(variables, x, rngs={"dropout": KEY})


def test_attention_fn_passes_its_options_on(rng, implementation):
    operands, options = attention_oracle.qkv(rng, 2, 5, 5, 4, 2, 64), {"logits_soft_cap": 2.0, "sinks": jnp.ones(4)}
    result = jbs.make_attention_fn(**options, implementation=implementation)(*operands, is_causal=True)
    expected = attention_oracle.Attention.of(*operands, **options, is_causal=True)
    expected.check(result, attention_oracle.precision(implementation))
    with pytest.raises(TypeError, match="causal is no option"):
        jbs.make_attention_fn(causal=True)
