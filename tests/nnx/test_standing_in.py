"""The layers can be traced as `intercept` traces them, with plain arrays in the place of quantized ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from jax_blockscale.array import storage, trees
from jax_blockscale.linen import Dense
from support.operands import abstract

X = abstract(3, 32)


def model():
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(8, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs), nnx.LinearGeneral(32, (2, 4), rngs=rngs)
    return qnn.quantize_model(nnx.Sequential(*layers), "mxfp4", filter=True)


def test_a_frozen_kernel_is_reached_by_prepare():
    state = nnx.state(nnx.eval_shape(model), qnn.QuantizedParam)
    prepared = jax.eval_shape(lambda state: jbs.prepare(state, target="sm90"), state)
    assert {storage.layout(kernel.get_value()) for _, kernel in nnx.to_flat_state(prepared)} == {"bf16"}


@pytest.mark.parametrize("replace", [lambda tree: tree, jbs.dequantize], ids=["kept", "replaced"])
def test_nnx_layers_run_on_their_kernels_or_on_stand_ins(replace):
    layers = jax.eval_shape(lambda: replace(model()))
    with trees.standing_in():
        traced = jax.make_jaxpr(lambda layers, tokens: layers(tokens))(layers, abstract(3, dtype=jnp.int32))
    assert [(aval.shape, aval.dtype) for aval in traced.out_avals] == [((3, 2, 4), jnp.float32)]


@pytest.mark.slow
def test_intercept_runs_a_converted_model_packed(on_cpu):
    def run(layers):
        return layers(jnp.arange(3))

    layers = model()
    np.testing.assert_allclose(jax.jit(jbs.intercept(run))(layers), run(layers), atol=1e-6)
    assert [report.op for report in jbs.explain(jbs.intercept(run), layers)] == ["take", "matmul", "matmul"]


@pytest.mark.parametrize("input_format", [None, "mxfp8"])
def test_dense_multiplies_by_a_stand_in_as_it_is(input_format):
    layer = Dense(8, format="mxfp4", input_format=input_format, dtype=jnp.bfloat16)
    variables = jax.eval_shape(lambda x: jbs.dequantize(layer.init(jax.random.key(0), x)), X)
    with trees.standing_in():
        reports = jbs.explain(layer.apply, variables, X, target="reference")
        with pytest.raises(ValueError, match=r"must be mxfp4 \(16, 8\)"):
            jax.make_jaxpr(layer.apply)(variables, abstract(3, 16))
    assert [report.config["w"] for report in reports if report.op == "matmul"] == ["float32[32,8]"]
    with pytest.raises(ValueError, match=r"must be mxfp4 \(32, 8\)"):
        jax.make_jaxpr(lambda *args: layer.apply(*args))(variables, X)
