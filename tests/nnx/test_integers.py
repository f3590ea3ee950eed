"""The NNX and Linen layers, and `quantize_params`, serve the integer formats packed, in any order of their columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from jax_blockscale import linen
from support import intercepted, meshes, reordered
from support.operands import normal
from support.oracles import moe_oracle, oracle
from support.reordered import expanded, values

pytestmark = pytest.mark.usefixtures("on_cpu")


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(40, 64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 64, decode=False, rngs=rngs)
        self.adapted = nnx.LoRALinear(64, 64, lora_rank=2, b_initializer=nnx.initializers.normal(), rngs=rngs)

    def __call__(self, tokens):
        return self.embed.attend(self.adapted(self.attention(self.embed(tokens))))


TOKENS = np.array([[3, 39, 0, 7]])


def test_quantize_model_takes_every_kind_of_layer():
    plain = Model(nnx.Rngs(0))
    model = qnn.quantize_model(plain, "uint4_g32", filter=True)
    assert len(nnx.to_flat_state(nnx.state(model, qnn.QuantizedParam))) == 6
    for path, variable in nnx.to_flat_state(nnx.state(model, qnn.QuantizedParam)):
        kernel = values(variable.get_value())
        layer = dict(nnx.iter_modules(plain))[path[:-1]]
        own = getattr(layer, path[-1])
        own[...] = (kernel.T if path[-1] == "embedding" else kernel).reshape(own.shape).astype(np.float32)
    intercepted.assert_close(
        nnx.jit(Model.__call__)(model, TOKENS), intercepted.in_float64(Model.__call__, plain, TOKENS)
    )


@pytest.mark.parametrize(("format", "dtype"), [("int4_g64", jnp.float16), ("int8_g32", jnp.bfloat16)])
def test_linear_and_dense(rng, format, dtype):
    x, options = normal(rng, 3, 96, dtype=dtype), {"format": format, "param_dtype": dtype}
    layer, dense = qnn.Linear(96, 8, **options, rngs=nnx.Rngs(0)), linen.Dense(8, **options)
    variables = serialization.msgpack_restore(serialization.to_bytes(made := dense.init(jax.random.key(0), x)))
    for kernel, y in (layer.kernel.get_value(), layer(x)), (made["quantized"]["kernel"], dense.apply(variables, x)):
        assert (kernel.format, kernel.to_packed().scales.dtype, y.dtype) == (format, dtype, dtype)
        oracle.Product(x, kernel).assert_is(y)


def test_attention_projections(rng):
    options = {"num_kv_heads": 1, "decode": False}
    layer = qnn.MultiHeadAttention(2, 64, format="int4_g32", **options, rngs=nnx.Rngs(0))
    plain, x = nnx.MultiHeadAttention(2, 64, **options, rngs=nnx.Rngs(0)), normal(rng, 1, 4, 64, dtype=jnp.float32)
    for name in "query", "key", "value", "out":
        kernel = getattr(plain, name).kernel
        kernel[...] = expanded(getattr(layer, name).kernel.get_value()).reshape(kernel.shape)
    intercepted.assert_close(
        nnx.jit(lambda layer: layer(x))(layer), oracle.values(nnx.jit(lambda layer: layer(x))(plain))
    )


def test_layers_on_weights_that_have_an_order(rng):
    x, w = normal(rng, 3, 64, dtype=jnp.float32), reordered.random(rng, 64, 64).T
    model = nnx.LoRA(64, 4, 64, base_module=qnn.Linear.from_weights(w), rngs=nnx.Rngs(0))
    oracle.Product(x, values(w)).assert_is(nnx.jit(lambda model: model(x))(model))
    gradients = nnx.jit(nnx.grad(lambda model: model(x).sum()))(model)
    assert set(gradients) == {"lora_a", "lora_b"}
    dense = linen.Dense(64, use_bias=False, format="uint4_g32")
    variables = serialization.msgpack_restore(serialization.to_bytes({"quantized": {"kernel": w}}))
    oracle.Product(x, values(w)).assert_is(dense.apply(variables, x))

    given = moe_oracle.Layer.random(rng, (3,), experts=2, k=64, hidden=32, n=8, format="int4_g32")
    given = given._replace(gate_up=reordered.random(rng, 2, 64, 64).mT)
    experts = qnn.Experts.from_weights(*given[1:3], *given[5:], activation=moe_oracle.GPT_OSS)
    expanded(given).assert_gives(nnx.jit(lambda experts: experts(given.x, *given[3:5]))(experts))


def test_annotations_shard_zero_points_and_leave_the_order_whole(rng):
    w = reordered.random(rng, 256, 64).T
    with jax.set_mesh(meshes.make("auto")):
        layer = qnn.Linear.from_weights(w)
        layer.kernel = qnn.QuantizedParam(jbs.prepare(w), out_sharding=(None, "model"))
        specs = jax.tree.leaves(nnx.get_partition_spec(jbs.unprepare(nnx.state(layer, qnn.QuantizedParam))))
        assert specs == [P("model", None)] * 3 + [P(None)]
        x = normal(rng, 3, 64, dtype=jnp.float32)
        oracle.Product(x, values(w)).assert_is(nnx.jit(lambda layer: layer(x))(layer))


def test_quantize_params(rng):
    def model(params, x):
        x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
        return jnp.einsum("td,dhs->ths", x, params["heads"]), params["layers"][0] ** 2

    params, x = intercepted.parameters(rng, layers=(2, 64, 64), heads=(64, 2, 8)), normal(rng, 3, 64, dtype=jnp.float32)
    packed, reports = intercepted.check(model, params, x, format="uint4_g64")
    assert intercepted.blocked_axes(packed) == {"layers": -2, "heads": -3}
    intercepted.assert_packed(reports, "matmul", "matmul", "dequantize")
    assert reports[-1].config["reason"] == "it is not a product"


def test_only_weights_take_them():
    for options in {"input_format": "int4_g32"}, {"cache_format": "int8_g32"}, {"recipe": "int4_g32"}:
        with pytest.raises(ValueError, match=r"int\d_g32"):
            qnn.MultiHeadAttention(2, 64, **options, rngs=nnx.Rngs(0))
    stored, target = (jbs.quantize(jnp.ones((32, 2), dtype), "int4_g32") for dtype in (jnp.float16, jnp.float32))
    with pytest.raises(ValueError, match="stored with float16 scales, but its target has bfloat16"):
        serialization.from_bytes(target, serialization.to_bytes(stored))
