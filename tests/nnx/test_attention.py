"""`nnx.MultiHeadAttention`, and Flax's own layers on `make_attention_fn`, agree with float64 in prefill and decode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from support.operands import normal
from support.oracles import oracle
from support.oracles.attention_oracle import Attention

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
RANDOM = nnx.initializers.normal(1.0)


def make(**options):
    return qnn.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0), **options)


def make_gqa(**options):
    """Returns a layer whose two query heads share one KV head, with random biases."""
    layer = qnn.MultiHeadAttention(2, 64, num_kv_heads=1, bias_init=RANDOM, rngs=nnx.Rngs(0), **options)
    if layer.sinks is not None:
        layer.sinks[...] = jnp.array([1.0, -1.0])
    return layer


def expected(layer, x, memory=None, cache_format=None, **options):
    """Returns the result in float64 of an NNX layer, or of a Linen layer's parameters."""

    def project(name, x):
        if isinstance(layer, dict):
            kernel, bias = layer[name]["kernel"], layer[name]["bias"]
        else:
            kernel, bias = getattr(layer, name).kernel.get_value(), getattr(layer, name).bias[...]
        return x @ oracle.values(kernel).reshape(64, -1) + oracle.values(bias).ravel()

    inputs = {"query": x, "key": x if memory is None else memory, "value": x if memory is None else memory}
    query, key, value = (
        project(name, oracle.values(each)).reshape(*each.shape[:2], -1, 32) for name, each in inputs.items()
    )
    if rotary := getattr(layer, "rotary", None):
        query, key = (rotary(each, np.arange(x.shape[1])) for each in (query, key))
    if cache_format is not None:
        key, value = (jbs.quantize(each.astype(np.float32), cache_format) for each in (key, value))
    return project("out", Attention.of(query, key, value, **options).out.reshape(x.shape))


def decoded(layer, x, **arguments):
    """Returns the layer's results for the tokens of `x`, decoded one at a time."""
    step = nnx.jit(lambda layer, x: layer(x, decode=True, **arguments))
    return np.concatenate([step(layer, x[:, i : i + 1]) for i in range(x.shape[1])], axis=1)


def scaled_by_position(x, positions):
    return x * (1 + positions[..., None, None] / 8)


def test_an_unquantized_layer_has_flax_s_parameters_and_result(rng):
    layer, x = make_gqa(precision="highest"), normal(rng, 2, 6, 64, dtype=F32)
    stock = nnx.MultiHeadAttention(2, 64, num_kv_heads=1, bias_init=RANDOM, rngs=nnx.Rngs(0))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(layer), nnx.state(stock))
    y = nnx.jit(lambda layer: layer(x, mask=nnx.make_causal_mask(x[..., 0])))(layer)
    np.testing.assert_allclose(y, expected(layer, x, is_causal=True), atol=1e-4)


def test_every_option_with_and_without_the_cache(rng, on_cpu):
    options = {"window": 3, "use_sinks": True, "logits_soft_cap": 2.0, "rotary": scaled_by_position}
    layer, x = make_gqa(format="nvfp4", cache_format="mxfp8", **options), normal(rng, 2, 6, 64, dtype=F32)
    exact = functools.partial(expected, layer, x, local_window_size=(2, 0), sinks=layer.sinks[...], logits_soft_cap=2.0)
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x))(layer), exact(), atol=1e-4)

    layer.init_cache((2, 5, 64))
    step = nnx.jit(lambda layer, x: layer(x, decode=True, epilogue=lambda y: y + x))
    decoded = np.concatenate([step(layer, x[:, start : start + 2]) for start in (0, 2, 4)], axis=1)
    np.testing.assert_allclose(decoded, exact(cache_format="mxfp8") + x, atol=1e-4)
    assert (layer.cache.format, layer.cache.lengths.tolist()) == ("mxfp8_e4m3", [6, 6])


def test_padded_prompts(rng):
    layer, x = make_gqa(format="mxfp4", decode=True), normal(rng, 2, 6, 64, dtype=F32)
    layer.init_cache((2, 8, 64))
    y = nnx.jit(lambda layer: layer(x, lengths=[6, 2]))(layer)
    lengths = {"query_seq_lengths": [6, 2], "key_value_seq_lengths": [6, 2]}
    np.testing.assert_allclose(y, expected(layer, x, is_causal=True, **lengths), atol=0.05)  # bfloat16 cache
    assert layer.cache.lengths.tolist() == [6, 2]


def test_a_recipe_reaches_every_parameter():
    layer = make_gqa(recipe="nvfp4", use_sinks=True)
    gradients = nnx.eval_shape(nnx.grad(lambda layer: layer(jnp.ones((1, 16, 64))).sum()), layer)
    assert jax.tree.map(jnp.shape, gradients) == jax.tree.map(jnp.shape, nnx.state(layer, nnx.Param))
    assert layer.query.recipe == jbs.Recipe.named("nvfp4")


@pytest.mark.parametrize("param_dtype", [F32, BF16])
def test_float32_inputs_decode_in_float32(rng, param_dtype):
    layer, x = make(precision="highest", param_dtype=param_dtype), normal(rng, 2, 5, 64, dtype=F32)
    layer.init_cache((2, 8, 64))
    np.testing.assert_allclose(decoded(layer, x), expected(layer, x, is_causal=True), atol=2e-5)
    assert layer.cache.dtype == F32


@pytest.mark.parametrize(
    ("options", "asked", "inputs", "stored"),
    [
        ({}, None, BF16, F32),
        ({"format": "mxfp4"}, None, F32, F32),
        ({"dtype": F16}, None, F32, F16),
        ({"param_dtype": BF16}, None, BF16, BF16),
        ({}, BF16, F32, BF16),
    ],
)
def test_the_dtype_of_the_cache(options, asked, inputs, stored):
    def cache_before_and_after():
        layer = make(**options)
        layer.init_cache((1, 4, 64), asked)
        before = layer.cache.get_value()
        layer(jnp.ones((1, 1, 64), inputs), decode=True)
        return before, layer.cache.get_value()

    assert [cache.dtype for cache in jax.eval_shape(cache_before_and_after)] == [stored] * 2


@pytest.mark.parametrize("decode", [False, True])
def test_the_layer_s_precision_reaches_attention(decode):
    with pytest.raises(ValueError, match="precision='exact'"):
        jbs.make_attention_fn()(*[jnp.ones((1, 1, 32))] * 3, precision="exact")
    layer = make()
    layer.init_cache((1, 4, 64))
    layer.precision = "exact"  # the projections keep their own precision
    with pytest.raises(ValueError, match="precision='exact'"):
        layer(jnp.ones((1, 1, 64)), decode=decode)


def test_a_window_that_is_wider_than_the_capacity(rng):
    layer, x = make(window=5, precision="highest"), normal(rng, 1, 6, 64, dtype=F32)
    layer.init_cache((1, 4, 64))
    y = decoded(layer, x)
    np.testing.assert_allclose(y[:, :4], expected(layer, x, local_window_size=(4, 0))[:, :4], atol=2e-5)
    assert np.isnan(y[:, 4:]).all()


def test_lengths_mask_the_keys_of_self_attention_only(rng):
    layer, (x, memory), lengths = make(precision="highest"), normal(rng, 2, 2, 4, 64, dtype=F32), [4, 2]
    of_memory = expected(layer, x, memory, query_seq_lengths=lengths)
    np.testing.assert_allclose(layer(x, memory, lengths=lengths), of_memory, atol=2e-5)
    of_itself = expected(layer, x, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    np.testing.assert_allclose(layer(x, x, lengths=lengths), of_itself, atol=2e-5)

    mask = np.array([True, False, True, True]).reshape(1, 1, 1, 4)
    of_one = expected(layer, x[:, :1], memory, mask=mask, query_seq_lengths=[1, 0])
    np.testing.assert_allclose(layer(x[:, :1], memory, mask=mask, lengths=[1, 0]), of_one, atol=2e-5)
    layer.init_cache((2, 8, 64))
    with pytest.raises(ValueError, match="a key for each query, not 4 for 1"):
        layer(x[:, :1], memory, lengths=[1, 1], decode=True)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 0, 64), (0, 3, 64), (2, 0, 3, 64), (0, 64)])
@pytest.mark.parametrize("options", [{}, {"format": "mxfp4", "cache_format": "mxfp8", "rotary": lambda x, _: x}])
def test_empty_inputs(shape, options):
    layer, x, lengths = make(**options), jnp.ones(shape), np.zeros(shape[:-2], np.int32)
    layer.init_cache((*shape[:-2], 4, 64))
    assert layer(x).shape == layer(x, lengths=lengths).shape == layer(x, decode=True).shape == shape
    assert not layer.cache.lengths.any()


def test_an_empty_memory_gives_zeros():
    np.testing.assert_array_equal(make()(jnp.ones((1, 2, 64)), jnp.ones((1, 0, 64))), np.zeros((1, 2, 64)))


def test_a_prompt_that_cannot_fit_leaves_the_cache_as_it_was():
    layer = make()
    layer.init_cache((1, 2, 64))
    with pytest.raises(ValueError, match="capacity of 2"):
        layer(jnp.ones((1, 3, 64)), decode=True)
    assert layer.cache.lengths.tolist() == [0]


def test_flax_s_serialization_stores_a_state_with_a_cache(rng):
    def make(seed, capacity=8):
        layer = qnn.MultiHeadAttention(2, 64, format="mxfp4", cache_format="nvfp4", decode=True, rngs=nnx.Rngs(seed))
        layer.init_cache((1, capacity, 64))
        return layer

    def pure(layer):
        return nnx.to_pure_dict(nnx.state(layer))

    layer = make(0)
    nnx.jit(lambda layer: layer(normal(rng, 1, 3, 64)))(layer)
    stored = serialization.to_bytes(pure(layer))
    jax.tree.map(np.testing.assert_array_equal, serialization.from_bytes(pure(make(1)), stored), pure(layer))
    with pytest.raises(ValueError, match="/cache"):
        serialization.from_bytes(pure(make(1, capacity=256)), stored)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"decode": True}, {}, "call init_cache first"),
        ({"dropout_rate": 0.1}, {}, "never hold"),
        ({}, {"sow_weights": True}, "never hold"),
        ({}, {"input_positions": jnp.zeros((1, 2))}, "rotary function"),
        ({"window": 0}, {}, "window=0"),
    ],
)
def test_errors(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        nnx.eval_shape(lambda: make_gqa(**options)(jnp.ones((1, 2, 64)), **arguments))


class TestFlaxsOwnLayers:
    # The third key is masked, even for its own query.
    MASK = np.array([True, True, False, True, True]).reshape(1, 1, 1, 5)

    def test_nnx_gives_flax_s_result(self, rng, on_cpu):  # on a GPU, Flax's attention ignores its precision
        def run(**options):
            layer = nnx.MultiHeadAttention(2, 32, decode=False, precision="highest", rngs=nnx.Rngs(0), **options)
            return nnx.jit(lambda layer: layer(x, is_causal=True))(layer)

        x = normal(rng, 1, 32, 32, dtype=F32)
        np.testing.assert_allclose(run(attention_fn=jbs.make_attention_fn()), run(), atol=1e-5)

    def test_nnx_decodes_causally(self, rng):
        x, attention_fn = normal(rng, 2, 5, 64, dtype=F32), jbs.make_attention_fn(is_causal=True)
        layer = nnx.MultiHeadAttention(2, 64, attention_fn=attention_fn, precision="highest", rngs=nnx.Rngs(0))
        layer.init_cache(x.shape)
        y = decoded(layer, x, mask=self.MASK, is_causal=True)
        np.testing.assert_allclose(y, expected(layer, x, mask=self.MASK, is_causal=True), atol=2e-5)

    @staticmethod
    def linen_steps(x, **options):
        attention_fn = jbs.make_attention_fn(**options)
        layer = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn, precision="highest", decode=True)
        variables, steps = jax.jit(layer.init)(jax.random.key(0), x), []
        step = jax.jit(lambda variables, x: layer.apply(variables, x, mutable="cache"))
        for i in range(x.shape[1]):
            y, cache = step(variables, x[:, i : i + 1])
            variables, steps = variables | cache, [*steps, y]
        return variables["params"], np.concatenate(steps, axis=1)

    def test_linen_decodes_causally(self, rng):
        x, options = normal(rng, 2, 5, 64, dtype=F32), {"is_causal": True, "key_value_seq_lengths": [5, 3]}
        params, y = self.linen_steps(x, **options)
        np.testing.assert_allclose(y, expected(params, x, **options), atol=2e-5)

    @pytest.mark.parametrize(
        ("option", "value"),
        [("local_window_size", (1, 0)), ("segment_ids", np.zeros((1, 3), int)), ("query_seq_lengths", [2])],
    )
    def test_what_needs_the_position_is_refused(self, option, value):
        with pytest.raises(ValueError, match=f"{option} needs the query's position"):
            self.linen_steps(jnp.ones((1, 3, 64)), **{option: value})
