"""A converted model gives what Flax's own layers give on the rounded kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from attention_oracle import normal
from flax import nnx

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn

RANDOM = nnx.initializers.normal(1.0)


def exact_in_mxfp4(key, shape, dtype):
    """Whichever axis is blocked, so that the oracle need not know."""
    return jax.random.choice(key, jnp.array([-6, -4, -1.5, 0.5, 1, 3, 4, 6], dtype), shape)


def options():
    return {"kernel_init": exact_in_mxfp4, "bias_init": RANDOM, "rngs": nnx.Rngs(0)}


@pytest.mark.parametrize(
    ("make", "shape", "equation", "bias_shape"),
    [
        (lambda: nnx.Linear(32, 8, **options()), (3, 32), "tk,kn->tn", (8,)),
        (lambda: nnx.LinearGeneral(32, (2, 4), **options()), (3, 32), "tk,khd->thd", (2, 4)),
        (lambda: nnx.LinearGeneral((4, 8), 8, axis=(0, -1), **options()), (4, 3, 8), "atb,abn->tn", (8,)),
        (
            lambda: nnx.LinearGeneral(32, 8, batch_axis={0: 2}, **options()),
            (2, 3, 5, 32),
            "bstk,bkn->bstn",
            (2, 1, 1, 8),
        ),
        (lambda: nnx.Einsum("...d, hdk -> ...hk", (2, 32, 4), (2, 4), **options()), (3, 32), "td,hdk->thk", (2, 4)),
        (lambda: nnx.Einsum("thk,hkd->td", (4, 8, 8), (8,), **options()), (3, 4, 8), "thk,hkd->td", (8,)),
        (lambda: nnx.Einsum("tek,nek->nte", (8, 2, 32), (8, 2), **options()), (3, 2, 32), "tek,nek->nte", (8, 1, 2)),
        (lambda: nnx.Einsum("tk,kn->n", (32, 8), (8,), **options()), (3, 32), "tk,kn->n", (8,)),
    ],
)
def test_each_kind_of_layer(rng, make, shape, equation, bias_shape):
    stock, x = make(), jnp.asarray(rng.integers(-4, 5, shape), jnp.float32)
    layer = qnn.quantize_model(stock, "mxfp4")
    assert isinstance(layer, type(stock))
    assert isinstance(layer.kernel, qnn.QuantizedParam)
    assert isinstance(stock.kernel, nnx.Param)
    expected = np.einsum(equation, *map(oracle.values, (x, stock.kernel[...]))) + oracle.values(
        stock.bias[...]
    ).reshape(bias_shape)
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x))(layer), expected, rtol=1e-6, atol=1e-6, strict=False)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.adapted = nnx.LoRALinear(32, 32, lora_rank=2, b_initializer=RANDOM, rngs=rngs)
        self.again = self.adapted
        self.head = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x):
        return self.head(self.again(self.adapted(self.attention(x))))


def test_a_model_with_attention_a_subclass_and_a_shared_layer(rng, on_cpu):
    stock, x = Model(), normal(rng, 1, 3, 32, dtype=jnp.float32)
    model = qnn.quantize_model(stock, "nvfp4", filter=nnx.Not(nnx.PathContains("head")))
    quantized = dict(nnx.to_flat_state(nnx.state(model, qnn.QuantizedParam)))
    assert {path[-2] for path in quantized} == {"adapted", "query", "key", "value", "out"}
    assert all(variable.get_value()._is_prepared for variable in quantized.values())
    assert model.again is model.adapted

    for path, variable in nnx.to_flat_state(nnx.state(stock)):
        if path in quantized:
            original = variable[...].reshape(32, 32)
            oracle.assert_same_bytes(quantized[path].get_value(), jbs.quantize(original, "nvfp4", axis=0))
            variable[...] = jnp.asarray(oracle.values(quantized[path].get_value()), jnp.float32).reshape(variable.shape)
    run = nnx.jit(lambda model: model(x))
    np.testing.assert_allclose(run(model), run(stock), atol=1e-4)

    rest = qnn.quantize_model(model, "mxfp4")
    assert (rest.head.format, rest.adapted.format) == ("mxfp4", "nvfp4")


def test_a_stack_for_scan(rng):
    def make(key):
        return nnx.LinearGeneral(32, (2, 4), kernel_init=exact_in_mxfp4, rngs=nnx.Rngs(key))

    stock, x = nnx.vmap(make)(jax.random.split(jax.random.key(0), 2)), normal(rng, 3, 32)
    y = nnx.scan(lambda layer: layer(x), in_axes=0, out_axes=0)(qnn.quantize_model(stock, "mxfp4"))
    oracle.assert_product(y.reshape(2, 3, 8), x, stock.kernel[...].reshape(2, 32, 8))


def test_what_is_no_matrix_product_is_refused_by_its_path():
    model = nnx.Sequential(nnx.Einsum("tk,k->tk", (32,), rngs=nnx.Rngs(0), kernel_init=RANDOM))
    with pytest.raises(ValueError, match="cannot quantize layers/0: 'tk,k->tk' is not a matrix product"):
        qnn.quantize_model(model, "mxfp4")


def test_an_einsum_serves_only_the_axes_that_it_was_quantized_for():
    layer = qnn.quantize_model(nnx.Einsum("tk,kn->tn", (32, 32), rngs=nnx.Rngs(0)), "mxfp4")
    assert jax.eval_shape(lambda: layer(jnp.ones((2, 3, 32)), "abk,kn->nab")).shape == (32, 2, 3)
    with pytest.raises(ValueError, match="cannot serve 'tn,kn->tk'"):
        layer(jnp.ones((3, 32)), "tn,kn->tk")
