"""`linen.Dense`, and the functions that plug into Flax's own layers."""

import attention_oracle
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import oracle
import pytest
from attention_oracle import normal
from flax import linen

import jax_blockscale as jbs
from jax_blockscale.linen import Dense

KEY, RANDOM = jax.random.key(0), linen.initializers.normal(1.0)


def test_a_quantized_kernel_lies_outside_params(rng):
    layer, x = Dense(64, format="mxfp4", bias_init=RANDOM, epilogue=jax.nn.relu), normal(rng, 3, 64)
    variables = layer.init(KEY, x)
    kernel, stock = variables["quantized"]["kernel"], linen.Dense(64, bias_init=RANDOM).init(KEY, x)["params"]
    oracle.assert_same_bytes(kernel, jbs.quantize(stock["kernel"], "mxfp4", axis=0))
    product = oracle.Product(x, kernel, stock["bias"])
    active, product.exact = product.exact > 0, np.maximum(product.exact, 0) - 1
    product.assert_is(layer.apply(variables, x, epilogue=lambda y: y - 1))

    gradients = jax.grad(lambda params: layer.apply({**variables, "params": params}, x).sum())(variables["params"])
    np.testing.assert_array_equal(gradients.pop("bias"), active.sum(axis=0))
    assert not gradients
    with pytest.raises(ValueError, match=r"must be nvfp4 \(64, 64\)"):
        Dense(64, format="nvfp4").apply(variables, x)


def test_a_recipe_takes_flax_s_parameters_and_a_stream_of_keys(rng):
    x = normal(rng, 32, 64, dtype=jnp.float32)
    variables = linen.Dense(64).init(KEY, x)
    operands = jbs.quantize(x, "mxfp4"), jbs.quantize(variables["params"]["kernel"], "mxfp4", axis=0)
    layer = Dense(64, recipe="mxfp4")
    oracle.assert_product(layer.apply(variables, x, rngs={"rounding": KEY}), *operands, is_tight=False)
    with pytest.raises(Exception, match='needs PRNG for "rounding"'):
        layer.apply(variables, x)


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
    wanted = jbs.partition_specs(kernel, jax.NamedSharding(mesh, jax.P("data", None, "model")))
    for leaf, sharding in zip(jax.tree.leaves(kernel), jax.tree.leaves(wanted), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    oracle.assert_product(jax.jit(model.apply)(variables, x, None)[1], x, kernel)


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
