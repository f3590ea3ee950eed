"""`nnx.Linear` agrees with float64, and works under Flax's transformations and optimizers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from jax_blockscale.array import storage
from support.operands import normal
from support.oracles import oracle

RANDOM = nnx.initializers.normal(1.0)


def linear(format="mxfp4", seed=0, **options):
    return qnn.Linear(64, 64, format=format, bias_init=RANDOM, rngs=nnx.Rngs(seed), **options)


def weights(layer):
    return layer.kernel.get_value(), layer.bias[...]


@pytest.mark.parametrize("format", ["mxfp4", "NVFP4", None])
def test_it_is_flax_s_layer_with_the_kernel_quantized(rng, format):
    layer, x = linear(format), normal(rng, 2, 3, 64)
    stock = nnx.Linear(64, 64, bias_init=RANDOM, rngs=nnx.Rngs(0))
    kernel = stock.kernel[...] if format is None else jbs.quantize(stock.kernel[...], format, axis=0)
    y = nnx.jit(lambda layer, x: layer(x))(layer, x)
    assert y.dtype == stock(x).dtype == jnp.float32
    oracle.assert_product(y, x, kernel, stock.bias[...])
    assert isinstance(layer.kernel, nnx.Param if format is None else qnn.QuantizedParam)


@pytest.mark.nvrtc
def test_bias_and_both_epilogues_run_in_one_kernel_on_bfloat16(rng):
    layer, x = linear(epilogue=jax.nn.relu), normal(rng, 3, 64)
    assert storage.is_prepared(layer.kernel.get_value())
    layer.kernel.set_value(jbs.prepare(layer.kernel.get_value(), target="sm90"))
    (report,) = jbs.explain(lambda layer, x: layer(x, epilogue=lambda y: y + x), layer, x, target="sm90")
    assert {"bias", "max", "add"} <= set(report.fused)
    assert (report.config["x"], report.config["prepared"]) == ("bfloat16[3,64]", True)


def test_a_module_is_a_prologue_and_gets_its_gradient(rng):
    modules = linear(), nnx.RMSNorm(64, scale_init=RANDOM, rngs=nnx.Rngs(0))
    x = normal(rng, 3, 64, dtype=jnp.float32)

    def gradients(apply):
        def loss(modules):
            y = apply(*modules)
            return (y**2).sum(), y

        return nnx.jit(nnx.grad(loss, has_aux=True))(modules)

    got, y = gradients(lambda layer, norm: layer(x, prologue=norm))
    oracle.assert_product(y, modules[1](x), *weights(modules[0]), is_tight=False)
    expected, _ = gradients(lambda layer, norm: layer(norm(x)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), got, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: nnx.LinearGeneral((2, 32), (4, 2), axis=(-2, -1), rngs=rngs),
        lambda rngs: nnx.Einsum("thd,hdn->tn", (2, 32, 8), rngs=rngs),
    ],
    ids=["LinearGeneral", "Einsum"],
)
def test_converted_layers_take_a_prologue(rng, make):
    layer, x = qnn.quantize_model(make(nnx.Rngs(0)), "mxfp4"), normal(rng, 3, 2, 32, dtype=jnp.float32)
    got, expected = nnx.jit(lambda layer: (layer(x, prologue=jnp.square), layer(x * x)))(layer)
    np.testing.assert_array_equal(got, expected)


def test_a_call_s_epilogue_follows_the_layer_s(rng):
    layer, x = linear(epilogue=jax.nn.relu), normal(rng, 3, 64)
    expected = oracle.Product(x, *weights(layer))
    expected.exact = np.maximum(expected.exact, 0) - 1
    expected.assert_is(layer(x, epilogue=lambda y: y - 1))


def test_dtypes(rng):
    x = normal(rng, 3, 64, dtype=jnp.float32)
    assert linear(dtype=jnp.bfloat16)(x).dtype == jnp.bfloat16
    assert linear(param_dtype=jnp.bfloat16)(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert linear(dtype=jnp.bfloat16, preferred_element_type=jnp.float32)(x).dtype == jnp.float32


def test_input_format(rng):
    layer, x = linear(input_format="mxfp8"), normal(rng, 3, 64)
    oracle.assert_product(layer(x), jbs.quantize(x, "mxfp8"), *weights(layer), is_tight=False)


def test_from_weights_keeps_the_bytes(rng):
    kernel, bias, x = oracle.random_quantized(rng, "nvfp4", (64, 64)).T, normal(rng, 64), normal(rng, 3, 64)
    layer = qnn.Linear.from_weights(kernel, bias)
    oracle.assert_same_bytes(layer.kernel.get_value(), kernel)
    oracle.assert_product(layer(x), x, kernel, bias)


def test_grad_and_optimizers_leave_the_kernel_alone(rng):
    layer, x = linear(), normal(rng, 3, 64, dtype=jnp.float32)
    kernel, bias = weights(layer)
    gradients, dgrad = nnx.grad(lambda layer, x: layer(x).sum(), argnums=(0, 1))(layer, x)
    oracle.assert_product(dgrad, np.ones((3, 64)), oracle.values(kernel).T)
    assert list(gradients) == ["bias"]
    nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param).update(layer, gradients)
    np.testing.assert_allclose(layer.bias[...], bias - 3, atol=1e-6)
    oracle.assert_same_bytes(layer.kernel.get_value(), kernel)


def test_weight_decay_on_a_state_s_floats_leaves_the_kernel_alone():
    layer = linear("nvfp4")
    (kernel, bias), state = weights(layer), nnx.state(layer)
    floats = jax.tree.map(lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating), state)
    optimizer = optax.masked(optax.adamw(1.0, weight_decay=0.5), floats)
    updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, state), optimizer.init(state), state)
    nnx.update(layer, optax.apply_updates(state, updates))
    np.testing.assert_array_equal(layer.bias[...], bias / 2)
    oracle.assert_same_bytes(layer.kernel.get_value(), kernel)


def test_a_recipe_trains_as_matmul_does(rng):
    layer, x = linear(None, recipe="mxfp8"), normal(rng, 32, 64, dtype=jnp.float32)
    gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
    rounded = jbs.quantize(x.T, "mxfp8")
    oracle.assert_product(
        gradients["kernel"][...], rounded, jbs.quantize(jnp.ones((32, 64)), "mxfp8", axis=0), is_tight=False
    )


def test_a_stochastic_recipe_draws_a_new_key_each_step(rng):
    recipe = dataclasses.replace(jbs.Recipe.named("mxfp4"), hadamard=False)
    x = normal(rng, 32, 64, dtype=jnp.float32)
    step = nnx.jit(lambda layer: nnx.grad(lambda layer: (layer(x) * x).sum())(layer)["kernel"][...])
    layer, twin = linear(None, recipe=recipe), linear(None, recipe=recipe)
    first, second = step(layer), step(layer)
    assert (first != second).any()
    np.testing.assert_array_equal(step(twin), first)
    assert qnn.Linear(8, 8, recipe=recipe, rngs=nnx.Rngs(params=0, rounding=1)).rounding.tag == "rounding"


def test_vmap_makes_a_stack_that_scan_runs(rng):
    stack = nnx.vmap(lambda key: linear(seed=key))(jax.random.split(jax.random.key(0), 2))
    x, (kernels, biases) = normal(rng, 3, 64), weights(stack)
    assert kernels.shape == (2, 64, 64)
    mapped = nnx.vmap(lambda layer: layer(x))(stack)
    oracle.assert_product(mapped, x, kernels, biases[:, None])
    scanned = nnx.scan(lambda layer, x: (x, layer(x)), in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0))(stack, x)
    oracle.assert_product(scanned[1], x, kernels, biases[:, None])


def test_lora_learns_on_a_frozen_kernel(rng):
    model, x = nnx.LoRA(64, 4, 64, base_module=linear(), rngs=nnx.Rngs(1)), normal(rng, 3, 64, dtype=jnp.float32)
    oracle.assert_product(model(x), x, *weights(model.base_module), is_tight=False)
    gradients = nnx.grad(lambda model: model(x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    assert set(gradients) == {"lora_a", "lora_b"}
    expected = (oracle.values(x) @ oracle.values(model.lora_a[...])).T @ np.ones((3, 64))
    np.testing.assert_allclose(gradients["lora_b"][...], expected, atol=0.01)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: linear(recipe="mxfp8"), ValueError, "leave format and input_format out"),
        (lambda: linear("fp4"), ValueError, "'fp4' is not a format"),
        (lambda: linear(epilogue=3), TypeError, "epilogue must be a function"),
        (lambda: linear(dot_general=jax.lax.dot_general), TypeError, "takes no dot_general"),
        (lambda: linear()(jnp.ones((3, 32))), ValueError, "K = 32"),
        (lambda: qnn.Linear.from_weights(weights(linear())[0].T), ValueError, "stored transposed"),
        (lambda: qnn.Linear.from_weights(weights(linear())[0], format="nvfp4"), ValueError, "mxfp4 already"),
        (lambda: qnn.Linear.from_weights(jnp.ones((4, 2)), jnp.ones(4)), ValueError, r"bias \[N\]"),
        (lambda: qnn.QuantizedParam(jnp.ones(2)), TypeError, "must be a QuantizedArray"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_flax_s_own_linear_takes_our_dot_general(rng, on_cpu):
    x = normal(rng, 1, 32, 32, dtype=jnp.float32)
    layer = nnx.Linear(32, 8, dot_general=jbs.make_dot_general("mxfp8"), rngs=nnx.Rngs(0))
    operands = jbs.quantize(x, "mxfp8"), jbs.quantize(layer.kernel[...], "mxfp8", axis=0)
    oracle.assert_product(layer(x), *operands, is_tight=False)
