"""One layer is rounded as GPTQ in float64 rounds it, and soundly whatever its inputs are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.formats import SPECS
from jax_blockscale.transforms.calibration import gptq
from jax_blockscale.transforms.calibration.rows import values_of
from support.calibrated import D, assert_same_values, calibrated, correlated, loss
from support.intercepted import parameters
from support.oracles import oracle


def linear(w, x):
    return x @ w


def in_tier(formats, quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.thorough) for each in formats]


@pytest.fixture
def w(rng):
    return parameters(rng, w=(D, 16))["w"]


def nearest_values(q, k, targets):
    """Returns the values that are nearest to `targets` among those that column `k` of `q` can hold."""
    definition, zero_points = (oracle.FORMATS | oracle.INTEGER_FORMATS)[q.format], q.to_packed().zero_points
    elements = definition.values[np.isfinite(definition.values)]
    if q.format == "mxint8":
        elements = elements[elements > -2]  # quantizing leaves out the code that has no opposite
    if zero_points is not None:
        elements = elements - np.asarray(zero_points)[:, k // definition.block, None]
    values = elements * oracle.element_scales(q)[:, k, None]
    return values[np.arange(len(values)), abs(values - targets[:, None]).argmin(axis=1)]


ROUNDED = sorted(oracle.FORMATS.keys() - {"fp8_128x128"} | oracle.INTEGER_FORMATS.keys())


@pytest.mark.parametrize("format", in_tier(ROUNDED, [*oracle.FP4, "int4_g32", "uint4_g64"]))
def test_each_code_is_that_of_the_papers_algorithm(rng, format):
    """The oracle updates the weights by the inverse Hessian, and takes the scales and the order as they were chosen."""
    x, w = correlated(rng, 512, 128), parameters(rng, w=(8, 128))["w"]
    hessian, spec = x.T @ x / 512 + np.eye(128, dtype=np.float32) / 8, SPECS[jbs.Format(format)]
    with jax.default_matmul_precision("highest"):
        factors = gptq.Factors.of(jnp.asarray(hessian), gptq.step_of(spec))
        packed = jax.jit(gptq.rounded, static_argnums=3)(w.T, factors, jbs.quantize(w, format).to_packed(), spec)
    q = jbs.from_packed(**packed._asdict(), format=format)
    np.testing.assert_allclose(values_of(packed, q.format, 128), values := oracle.values(q), rtol=2**-23)

    targets, inverse = w.astype(np.float64), np.linalg.inv(hessian.astype(np.float64))
    for k in np.asarray(factors.order):
        nearest = nearest_values(q, k, targets[:, k])
        # A target that is within float32's error of a tie may go either way.
        np.testing.assert_allclose(abs(values[:, k] - targets[:, k]), abs(nearest - targets[:, k]), rtol=0, atol=2e-6)
        targets -= np.outer(targets[:, k] - values[:, k], inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[k], inverse[k] / inverse[k, k])


@pytest.mark.parametrize("format", in_tier(oracle.FORMATS | oracle.INTEGER_FORMATS, ["mxfp4", "fp8_128x128"]))
def test_the_gain_holds_on_other_tokens_and_tensor_scales_stay(rng, format):
    w = parameters(rng, w=(144, 130))["w"]  # both axes end inside a block
    nearest, q, _ = calibrated(linear, w, correlated(rng, 512, 144), format=format)
    x = correlated(rng, 256, 144)
    assert loss(linear, q, w, x) < loss(linear, nearest, w, x) / 2
    assert jax.tree.structure(q) == jax.tree.structure(nearest)
    np.testing.assert_equal(*(np.asarray(each.to_packed().tensor_scale) for each in (q, nearest)))
    oracle.assert_product(jbs.matmul(x, q), x, q, is_tight=False)


def test_float16_scales_and_zero_points_are_stored_as_they_were_chosen(rng):
    w = parameters(rng, w=(144, 16))["w"].astype(np.float16)  # its rows end inside a block
    w[:, 0], w[:, 1], w[:, 2] = 0, abs(w[:, 1]), w[:, 2] / 4096  # the last has subnormal scales
    x = correlated(rng, 512, 144)
    x /= np.linalg.norm(x, axis=1, keepdims=True)  # so that no token's weight is capped
    nearest, q, (error,) = calibrated(linear, w, x, format="uint4_g128")
    assert q.to_packed().scales.dtype == np.float16
    assert (q.to_packed().zero_points != nearest.to_packed().zero_points).any()
    after, before = (np.linalg.norm(x @ (oracle.values(each) - w), axis=0) for each in (q, nearest))
    assert (after <= before / 2).all()
    assert error.after == pytest.approx(np.linalg.norm(after) / np.linalg.norm(x @ oracle.values(w)), rel=1e-3)


def test_the_errors_are_those_of_each_layers_result_after_the_layers_before_it(rng):
    def first(params, x):
        return x @ params["a"]

    def both(params, x):
        return jnp.sign(y := first(params, x)) * jnp.minimum(jnp.abs(y), 0.5) @ params["b"]

    params, x = parameters(rng, a=(D, D), b=(D, 16)), correlated(rng, 512, D)
    x /= np.linalg.norm(x, axis=1, keepdims=True) / 8  # so that no token's weight is capped
    nearest, q, (a, b) = calibrated(both, params, x[:300], x[300:])
    assert [(error.name, error.tokens) for error in (a, b)] == [("a", 512), ("b", 512)]
    pairs = (first, nearest), (first, q), (both, q | {"b": nearest["b"]}), (both, q)
    np.testing.assert_allclose([*a[2:], *b[2:]], [loss(*pair, params, x) for pair in pairs], rtol=1e-3)


def test_a_layer_cancels_the_error_of_the_one_before_it(rng):
    def model(params, x):
        return x @ (1 * params["a"]) @ params["b"]  # the first layer is no weight, so it keeps its error

    params, x = parameters(rng, a=(D, D), b=(D, 16)), correlated(rng, 512, D)
    lossy = params | {"a": jbs.quantize(params["a"], "mxfp4", axis=0)}
    q, _ = jbs.calibrate(model, lossy | {"b": jbs.quantize(params["b"], "nvfp4", axis=0)}, params, [(x,)])
    x = correlated(rng, 256, D)
    assert loss(model, q, params, x) < loss(model, lossy, params, x) / 2


def test_a_weight_that_has_an_order_is_read_by_it_and_never_rounded(rng, w):
    def model(params, x):
        return x @ params["stack"][1].T @ params["w"]

    packed = oracle.random_quantized(rng, "int4_g32", (2, D, D)).to_packed()
    order = np.stack([rng.permutation(D), rng.permutation(D)])
    params = {"stack": jbs.from_packed(packed.data, packed.scales, "int4_g32", order=order, dtype=np.float32), "w": w}
    plain, batches = jbs.dequantize(params), [(correlated(rng, 256, D),)]
    nearest = {"w": jbs.quantize(w, "nvfp4", axis=0)}
    (q, _), (expected, _) = (jbs.calibrate(model, each | nearest, each, batches) for each in (params, plain))
    assert q["stack"] is params["stack"]
    assert_same_values(q["w"], expected["w"])
    with pytest.raises(ValueError, match="cannot calibrate stack, since it has an order"):
        jbs.calibrate(model, params, plain, batches)


INPUTS = {
    "dead inputs": lambda rng: correlated(rng, 256, D) * (np.arange(D) % 4 == 0),
    "one live input": lambda rng: correlated(rng, 256, D) * (np.arange(D) == 5),
    "one token repeated": lambda rng: correlated(rng, 1, D).repeat(256, axis=0),
    "fewer tokens than inputs": lambda rng: correlated(rng, 40, D),
    "huge": lambda rng: correlated(rng, 256, D) * 1e30,
    "tiny": lambda rng: correlated(rng, 256, D) * 1e-30,
    "one huge input": lambda rng: correlated(rng, 256, D) * np.where(np.arange(D) == 5, 1e6, 1),
    "mostly padding": lambda rng: correlated(rng, 256, D) * (np.arange(256) < 60)[:, None],
}


@pytest.mark.parametrize("name", INPUTS)
def test_no_row_is_worse_than_nearest(rng, w, name):
    w[:, 0], x = 0, INPUTS[name](rng).astype(np.float32)
    nearest, q, (error,) = calibrated(linear, w, x)
    norms = np.linalg.norm(x := x.astype(np.float64), axis=1, keepdims=True)
    most = 2 * np.median(norms[norms > 0])
    after, before = (np.linalg.norm(x / np.maximum(norms, most) @ (oracle.values(y) - w), axis=0) for y in (q, nearest))
    assert (after <= before * 1.0001).all()
    assert error.tokens == np.count_nonzero(norms)
    assert 0 <= error.after < error.before < 1


def test_one_huge_token_does_not_decide_all(rng, w):
    x = correlated(rng, 256, D)
    x[0] = 1e4 * rng.standard_normal(D)
    nearest, q, _ = calibrated(linear, w, x)
    assert loss(linear, q, w, x[1:]) < loss(linear, nearest, w, x[1:]) / 2


def test_few_tokens_of_noise_do_no_harm_on_others(rng):
    w = parameters(rng, w=(D, 256))["w"]
    nearest, q, _ = calibrated(linear, w, rng.standard_normal((40, D), np.float32))
    assert loss(linear, q, w, np.eye(D)) < 1.01 * loss(linear, nearest, w, np.eye(D))


@pytest.mark.parametrize("tokens", [0, 1, 31])
def test_too_few_tokens_leave_a_layer_rounded_to_nearest(rng, w, tokens):
    x = correlated(rng, 64, D) * (np.arange(64) < tokens)[:, None]
    nearest, q, (error,) = calibrated(linear, w, x)
    assert_same_values(q, nearest)
    assert (error.tokens, error.after) == (tokens, error.before)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_inputs_that_are_not_finite_are_refused_by_the_weights_name(rng, w, value):
    x = correlated(rng, 64, D)
    x[3, 3] = value
    with pytest.raises(ValueError, match="cannot calibrate up: its inputs hold NaN or infinity"):
        calibrated(lambda params, x: x @ params["up"], {"up": w}, x)
