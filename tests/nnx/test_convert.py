"""A model that `quantize_model` has converted gives what Flax's own layers give on the rounded kernels."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from jax_blockscale.array import storage
from support.calibrated import correlated
from support.operands import normal
from support.oracles import oracle

RANDOM = nnx.initializers.normal(1.0)


def exact_in_mxfp4(key, shape, dtype):
    """Initializes a kernel that MXFP4 holds exactly along any axis, so the oracle need not know the blocked one."""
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
    bias = oracle.values(stock.bias[...]).reshape(bias_shape)
    expected = np.einsum(equation, oracle.values(x), oracle.values(stock.kernel[...])) + bias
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
    assert all(storage.is_prepared(variable.get_value()) for variable in quantized.values())
    assert model.again is model.adapted

    for path, variable in nnx.to_flat_state(nnx.state(stock)):
        if path in quantized:
            original = variable[...].reshape(32, 32)
            oracle.assert_same_bytes(
                quantized[path].get_value(), jbs.quantize(original, "nvfp4", axis=0, scale_rule="mse")
            )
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


def test_an_einsum_that_is_no_matmul_is_refused_by_its_path():
    model = nnx.Sequential(nnx.Einsum("tk,k->tk", (32,), rngs=nnx.Rngs(0), kernel_init=RANDOM))
    with pytest.raises(ValueError, match="cannot quantize layers/0: 'tk,k->tk' is not a matrix product"):
        qnn.quantize_model(model, "mxfp4")


def test_an_einsum_serves_only_the_axes_that_it_was_quantized_for():
    layer = qnn.quantize_model(nnx.Einsum("tk,kn->tn", (32, 32), rngs=nnx.Rngs(0)), "mxfp4")
    assert jax.eval_shape(lambda: layer(jnp.ones((2, 3, 32)), "abk,kn->nab")).shape == (32, 2, 3)
    with pytest.raises(ValueError, match="cannot serve 'tn,kn->tk'"):
        layer(jnp.ones((3, 32)), "tn,kn->tk")


def weights(layer):
    return layer.kernel, layer.bias


def assert_converts(stock, x, **options):
    """Converts `stock` and checks its result. Its kernels are exact in MXFP4, so only the order of sums may differ."""
    model = qnn.quantize_model(stock, "mxfp4", **options)
    assert nnx.state(model, qnn.QuantizedParam)
    np.testing.assert_allclose(nnx.jit(lambda model: model(x))(model), stock(x), rtol=1e-5, atol=1e-3)
    return model


def spectral_norm(layer):
    return nnx.SpectralNorm(layer, update_stats=False, rngs=nnx.Rngs(1))


def weight_norm(layer):
    return nnx.WeightNorm(layer, scale_init=nnx.initializers.constant(3.0), rngs=nnx.Rngs(1))


@pytest.mark.parametrize("wrap", [spectral_norm, weight_norm, lambda layer: spectral_norm(weight_norm(layer))])
def test_a_norm_is_applied_before_the_kernel_is_frozen(rng, on_cpu, wrap):
    layers = nnx.LinearGeneral(32, (2, 4), **options()), nnx.Linear(4, 4, **options())
    stock, x = wrap(nnx.Sequential(*layers)), normal(rng, 3, 32, dtype=jnp.float32)
    model = qnn.quantize_model(stock, "mxint8", filter=nnx.LinearGeneral, scale_rule="rceil")
    y = model(x)
    stock(x)  # which normalizes its kernels in place
    (kernel,) = (variable.get_value() for _, variable in nnx.to_flat_state(nnx.state(model, qnn.QuantizedParam)))
    oracle.assert_same_bytes(kernel, jbs.quantize(layers[0].kernel[...].reshape(32, 8), "mxint8", axis=0))
    first_bias, second_kernel, second_bias = (oracle.values(v[...]) for v in (layers[0].bias, *weights(layers[1])))
    hidden = (oracle.values(x) @ oracle.values(kernel)).reshape(3, 2, 4) + first_bias
    np.testing.assert_allclose(y, hidden @ second_kernel + second_bias, atol=1e-4)


def test_stacked_norms_are_converted_under_vmap(rng, on_cpu):
    stock = nnx.vmap(lambda _: weight_norm(nnx.Linear(32, 8, **options())))(jnp.arange(2))
    with pytest.raises(ValueError, match="cannot quantize layer_instance: it is stacked inside a WeightNorm"):
        qnn.quantize_model(stock, "mxint8")
    model = nnx.vmap(lambda layer: qnn.quantize_model(layer, "mxint8", scale_rule="rceil"))(stock)
    nnx.vmap(lambda layer: layer(jnp.ones((1, 32))))(stock)
    expected = jbs.quantize(stock.layer_instance.kernel[...], "mxint8", axis=1)
    oracle.assert_same_bytes(model.layer_instance.kernel.get_value(), expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda kernel: kernel[...],
        lambda kernel: jnp.asarray(kernel),
        lambda kernel: 2 * kernel - kernel,
        lambda kernel: kernel.T.T,
        lambda kernel: jnp.stack(list(kernel)),
        lambda kernel: kernel.astype(jnp.float32).reshape(kernel.shape),
    ],
    ids=["indexing", "asarray", "arithmetic", "transpose", "iteration", "methods"],
)
def test_a_converted_kernel_still_reads_as_flax_s(read):
    stock = nnx.vmap(
        lambda key: nnx.Einsum("tek,nekm->tenm", (3, 2, 32, 4), kernel_init=exact_in_mxfp4, rngs=nnx.Rngs(key))
    )(jax.random.split(jax.random.key(0), 2))
    np.testing.assert_array_equal(read(qnn.quantize_model(stock, "mxfp4").kernel), stock.kernel[...], strict=True)


def test_a_subclass_and_a_parent_that_read_kernels(rng, on_cpu):
    class Masked(nnx.Linear):
        def __call__(self, x):
            return jnp.dot(x, jnp.tril(self.kernel[...])) + super().__call__(x)

    class Autoencoder(nnx.Module):
        def __init__(self):
            self.masked, self.encoder = Masked(32, 32, **options()), nnx.Einsum("tk,nk->tn", (32, 32), **options())

        def __call__(self, x):
            return self.encoder(self.masked(x)) @ self.encoder.kernel[...] / 1024

    assert_converts(Autoencoder(), normal(rng, 3, 32, dtype=jnp.float32))


def test_a_hook_on_the_kernel_is_applied_once(rng, on_cpu):
    class Doubled(nnx.Param):
        def on_get_value(self, value):
            return 2 * value

    stock = nnx.Linear(32, 8, **options())
    with warnings.catch_warnings(action="ignore"):  # Flax has deprecated them
        stock.kernel = Doubled(stock.kernel[...])
    assert_converts(stock, normal(rng, 3, 32, dtype=jnp.float32))


def test_a_promote_dtype_keeps_its_effect_on_the_inputs(rng, on_cpu):
    def promote_dtype(arrays, dtype):
        x, *others = (array.astype(jnp.float32) for array in arrays)
        return jnp.abs(x), *others

    assert_converts(nnx.Linear(32, 8, promote_dtype=promote_dtype, **options()), normal(rng, 3, 32))


def test_a_format_replaces_a_recipe_and_keeps_an_input_format():
    trained = nnx.Linear(32, 8, dot_general=jbs.make_dot_general("mxfp8"), **options())
    model = qnn.quantize_model(nnx.Sequential(trained, qnn.Linear(8, 8, input_format="mxfp8", **options())), "mxfp4")
    assert [(layer.format, layer.input_format) for layer in model.layers] == [("mxfp4", None), ("mxfp4", "mxfp8_e4m3")]


class WithEpilogue(nnx.Linear):
    def epilogue(self, y):
        return y + 1


def halving(arrays, dtype):
    return [array / 2 for array in arrays]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnx.Linear(32, 8, dot_general=jnp.dot, **options()), "its own dot_general would"),
        (lambda: nnx.LinearGeneral(32, 8, dot_general=jnp.dot, **options()), "its own dot_general would"),
        (lambda: nnx.LinearGeneral(32, 8, dot_general_cls=object, **options()), "its own dot_general_cls"),
        (lambda: nnx.Einsum("tk,kn->tn", (32, 8), einsum_op=np.einsum, **options()), "its own einsum_op"),
        (lambda: nnx.Linear(32, 8, promote_dtype=halving, **options()), "promote_dtype does more than cast"),
        (lambda: WithEpilogue(32, 8, **options()), "its own epilogue would be overwritten"),
    ],
)
def test_what_a_layer_would_stop_doing_is_refused_by_its_path(make, message):
    with pytest.raises(ValueError, match=f"cannot quantize layers/0: {message}"):
        qnn.quantize_model(nnx.Sequential(make()), "mxfp4")


def test_tied_kernels_stay_tied(rng, on_cpu):
    first, second = nnx.Linear(32, 32, **options()), nnx.LinearGeneral(32, 32, **options())
    second.kernel, second.bias = weights(first)
    x = normal(rng, 3, 32, dtype=jnp.float32) / 1024
    model = assert_converts(nnx.Sequential(first, second, first), x)
    assert model.layers[0] is model.layers[2]
    assert all(a is b for a, b in zip(weights(model.layers[0]), weights(model.layers[1]), strict=True))


def test_a_tie_that_cannot_be_kept_is_refused_by_both_paths():
    embed, head = nnx.Embed(32, 32, rngs=nnx.Rngs(0)), nnx.Einsum("td,vd->tv", (32, 32), **options())
    plain, other = nnx.Linear(32, 32, **options()), nnx.Linear(32, 32, **options())
    head.kernel = plain.kernel = embed.embedding
    with pytest.raises(ValueError, match="layers/1: its kernel is tied to layers/0/embedding, which is not being"):
        qnn.quantize_model(nnx.Sequential(embed, head), "mxfp4", filter=nnx.Einsum)
    with pytest.raises(ValueError, match="layers/0: its kernel is tied to layers/1/kernel, which would be blocked"):
        qnn.quantize_model(nnx.Sequential(plain, head), "mxfp4")
    with pytest.raises(ValueError, match="layers/1: its kernel is tied to layers/0/kernel, which is not being"):
        qnn.quantize_model(nnx.Sequential(plain, head), "mxfp4", filter=nnx.Einsum)
    model = qnn.quantize_model(nnx.Sequential(embed, other, head), "mxfp4", filter=nnx.Linear)
    assert model.layers[2].kernel is model.layers[0].embedding


@pytest.mark.parametrize(("format", "rule"), [("mxfp4", "mse"), ("fp8_row", "nearest")])
def test_the_scale_rule_is_by_default_the_most_accurate(format, rule):
    stock = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
    expected = jbs.quantize(stock.kernel[...], format, axis=0, scale_rule=rule)
    oracle.assert_same_bytes(qnn.quantize_model(stock, format).kernel.get_value(), expected)
    with pytest.raises(ValueError, match=f"^scale_rule='best' does not apply to {format}"):
        qnn.quantize_model(stock, format, scale_rule="best")


@pytest.mark.parametrize("tokens", [(3,), pytest.param((), marks=pytest.mark.slow)])
def test_an_epilogue_sees_the_features_as_one_axis(rng, tokens):
    stock, x = nnx.LinearGeneral(32, (2, 4), **options()), rng.integers(-4, 5, (*tokens, 32)).astype(np.float32)
    y = nnx.jit(lambda layer: layer(x, epilogue=lambda y: y.cumsum(axis=1)))(qnn.quantize_model(stock, "mxfp4"))
    expected = x @ oracle.values(stock.kernel[...]).reshape(32, 8) + oracle.values(stock.bias[...]).ravel()
    np.testing.assert_allclose(y, expected.cumsum(axis=-1).reshape(*tokens, 2, 4), atol=1e-4)


@pytest.mark.nvrtc
@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "features"), [((2, 32), (64,)), ((64,), (2, 32))])
def test_the_bias_and_an_epilogue_run_in_the_matmul_of_a_general_layer(inputs, features):
    stock = nnx.LinearGeneral(inputs, features, axis=range(-len(inputs), 0), **options())
    layer, x = qnn.quantize_model(stock, "mxfp4"), jnp.ones((3, 5, *inputs), jnp.bfloat16)
    layer = jbs.prepare(layer, target="sm90")
    (report,) = jbs.explain(lambda layer: layer(x, epilogue=lambda y: y + x.reshape(y.shape)), layer, target="sm90")
    assert (report.fused, report.outside) == (("bias", "cast", "add"), ())


def test_a_square_kernel_that_is_made_plain_again_is_not_transposed(rng):
    stock, x = nnx.Einsum("tk,nk->tn", (32, 32), **options()), rng.integers(-4, 5, (3, 32)).astype(np.float32)
    dequantized, updated, assigned = (qnn.quantize_model(stock, "mxfp4") for _ in range(3))
    nnx.update(dequantized, jbs.dequantize(nnx.state(dequantized)))
    nnx.update(updated, nnx.state(stock))
    assigned.kernel.value = stock.kernel[...]
    for layer in dequantized, updated, assigned:
        assert isinstance(layer.kernel.get_value(), jax.Array)
        np.testing.assert_array_equal(layer.kernel[...], stock.kernel[...])
        np.testing.assert_array_equal(layer(x), x @ oracle.values(stock.kernel[...]).T)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("equation", "shape", "x_shape"),
    [("tk,k->t", (32,), (3, 32)), ("thk,hkn->tn", (1, 32, 1), (3, 1, 32)), ("tek,ekn->ten", (2, 32, 4), (3, 1, 32))],
)
def test_an_einsum_with_axes_of_size_one(rng, on_cpu, equation, shape, x_shape):
    assert_converts(nnx.Einsum(equation, shape, **options()), normal(rng, *x_shape, dtype=jnp.float32))


@pytest.mark.slow
def test_a_kernel_that_is_quantized_in_flax_s_shape_keeps_its_values(rng, on_cpu):
    stock, x = nnx.Einsum("tk,hnk->thn", (2, 4, 32), **options()), normal(rng, 3, 32, dtype=jnp.float32)
    expected = stock(x)
    stock.kernel = nnx.Param(jbs.quantize(stock.kernel[...], "mxfp4"))
    np.testing.assert_allclose(qnn.quantize_model(stock, "mxfp4")(x), expected, atol=1e-4)


def test_converting_nothing_is_an_error():
    model = nnx.Sequential(nnx.Linear(32, 8, **options()))
    with pytest.raises(ValueError, match=r"filter takes none .* like \('layers', 0\)"):
        qnn.quantize_model(model, "mxfp4", filter=lambda path, _: "typo" in path)
    for nothing in nnx.Embed(4, 4, rngs=nnx.Rngs(0)), qnn.quantize_model(model, "mxfp4"):
        with pytest.raises(ValueError, match="model has no Linear"):
            qnn.quantize_model(nothing, "nvfp4")


def test_calibration_lowers_the_error_and_leaves_the_models_state_alone(rng):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.heads, self.norm = nnx.LinearGeneral(64, (2, 32), rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
            self.out = nnx.LinearGeneral((2, 32), 64, axis=(-2, -1), rngs=rngs)
            self.dropout = nnx.Dropout(1e-6, rngs=rngs)

        def __call__(self, x):
            return self.out(self.dropout(jnp.tanh(self.norm(self.heads(x)) / 4)))

    model, (sample, x) = Model(nnx.Rngs(0)), correlated(rng, 2, 256, 64)
    nearest, calibrated = (qnn.quantize_model(model, "mxfp4", calibration=each) for each in (None, [(sample,)]))
    assert not calibrated.norm.mean[...].any()
    assert jax.tree.structure(nnx.state(calibrated)) == jax.tree.structure(nnx.state(nearest))
    assert np.linalg.norm(calibrated(x) - model(x)) < np.linalg.norm(nearest(x) - model(x)) / 2
