"""Transformers made of Linen's and Equinox's stock layers run on packed weights, with their code unchanged."""

import functools
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.intercepted import assert_close, is_quantized
from support.whole_models import (
    BIAS,
    GELU,
    HEADS,
    HIDDEN,
    LAYERS,
    TOKENS,
    VOCABULARY,
    WIDTH,
    assert_calibrates,
    assert_gradients_close,
    assert_runs_packed,
    exact,
    packed_everywhere,
    randomized,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class LinenBlock(nn.Module):
    dtype: Any = None
    decode: bool = False
    is_boxed: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        def options(*names):
            init = nn.initializers.normal(0.1)
            return {"dtype": self.dtype, "kernel_init": nn.with_partitioning(init, names) if self.is_boxed else init}

        mask = None if self.decode else nn.make_causal_mask(x[..., 0])
        attention = nn.MultiHeadDotProductAttention(HEADS, decode=self.decode, dtype=self.dtype, name="attention")
        x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
        h = nn.RMSNorm(dtype=self.dtype)(x)
        gate = nn.DenseGeneral((2, HIDDEN // 2), name="gate", **options(None, None, "model"))(h)
        up = nn.Einsum((2, HIDDEN // 2, WIDTH), "btd,ghd->btgh", name="up", **options(None, "model", None))(h)
        hidden = (nn.gelu(gate) * up).reshape(*x.shape[:-1], HIDDEN)
        return x + nn.Dense(WIDTH, name="down", **options("model", None))(hidden), None


class LinenTransformer(nn.Module):
    dtype: Any = None
    decode: bool = False
    is_boxed: bool = False
    scan_axis: int | None = None
    remat: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH, dtype=self.dtype, name="embed")
        block = nn.remat(LinenBlock) if self.remat else LinenBlock
        if self.scan_axis is not None:
            block = nn.scan(
                block,
                variable_axes={"params": self.scan_axis, "cache": 0},
                split_rngs={"params": True},
                length=LAYERS,
                metadata_params={nn.PARTITION_NAME: None},
            )
        x, _ = block(self.dtype, self.decode, self.is_boxed, name="layers")(embed(tokens), None)
        return embed.attend(nn.LayerNorm(dtype=self.dtype)(x))


def linen_variables(rng, model):
    """Returns random variables, without compiling the initializers."""
    types = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    variables = jax.tree.map(lambda type: np.zeros(type.shape, type.dtype), types)
    return variables | {"params": randomized(rng, variables["params"])}


def linen_axes(scan_axis):
    """Returns the axes that each weight is blocked along."""
    first = 1 if scan_axis == 1 else 0  # the layers' axis comes after it
    layers = {f"attention/{name}": -3 - first for name in ("query", "key", "value")}
    layers |= {"attention/out": (-4, -2) if first else (-3, -2), "gate": -3 - first, "up": -1, "down": -2 - first}
    return {"params/embed/embedding": -1} | {f"params/layers/{name}/kernel": axis for name, axis in layers.items()}


LINEN_OPS = ["take", *["matmul"] * 8]
LINEN_FUSED = [BIAS | {"div"}, BIAS, BIAS, BIAS, GELU, BIAS, BIAS, set()]
LINEN = [
    {},
    slow({"remat": True}),
    slow({"scan_axis": 0}),
    slow({"scan_axis": 1}),
    slow({"scan_axis": 0, "remat": True, "is_boxed": True}),
]


def ids(settings):
    return "-".join(f"{name}={value}" for name, value in settings.items()) or "plain"


@pytest.mark.parametrize("settings", LINEN, ids=ids)
def test_linen(rng, settings):
    model = LinenTransformer(**settings)
    packed, axes = packed_everywhere(model.apply, linen_variables(rng, model), TOKENS)
    assert axes == linen_axes(model.scan_axis)
    assert_close(jax.jit(jbs.intercept(model.apply))(packed, TOKENS), exact(model.apply, packed, TOKENS))
    assert_runs_packed(model.apply, packed, TOKENS, ops=LINEN_OPS, fused=LINEN_FUSED)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"scan_axis": 1, "remat": True, "is_boxed": True}], ids=ids)
def test_linen_gradients(rng, settings):
    model = LinenTransformer(**settings)
    packed = jbs.quantize_params(model.apply, linen_variables(rng, model), TOKENS, format="nvfp4")
    assert not is_quantized(packed["params"]["embed"]["embedding"])
    assert_gradients_close(model.apply, packed, TOKENS)


@pytest.mark.slow
def test_linen_boxes_keep_their_names(rng):
    model = LinenTransformer(scan_axis=0, is_boxed=True)
    packed, _ = packed_everywhere(model.apply, linen_variables(rng, model), TOKENS)
    box = packed["params"]["layers"]["down"]["kernel"]
    assert (box.names, box.value.format, box.value.shape) == ((None, "model", None), "nvfp4", (LAYERS, HIDDEN, WIDTH))


@pytest.mark.slow
def test_linen_in_bfloat16_over_float32_parameters(rng):
    model = LinenTransformer(dtype=jnp.bfloat16)
    packed, axes = packed_everywhere(model.apply, linen_variables(rng, model), TOKENS)
    assert axes == linen_axes(None)
    logits = jax.jit(jbs.intercept(model.apply))(packed, TOKENS)
    assert logits.dtype == jnp.bfloat16
    # The model itself rounds to eight bits about a dozen times in a row.
    assert_close(logits, exact(LinenTransformer().apply, packed, TOKENS), 2.0**-5)
    assert_runs_packed(model.apply, packed, TOKENS, ops=LINEN_OPS, fused=LINEN_FUSED)
    products = jbs.explain(jbs.intercept(model.apply), packed, TOKENS)[1:]
    assert all(report.config["x"].startswith("bfloat16") for report in products)


@pytest.mark.slow
@pytest.mark.parametrize("scan_axis", [None, 0])
def test_linen_decodes_with_a_mutable_cache(rng, scan_axis):
    model = LinenTransformer(decode=True, scan_axis=scan_axis)
    apply = functools.partial(model.apply, mutable=["cache"])
    packed, axes = packed_everywhere(apply, linen_variables(rng, model), TOKENS[:, :1])
    assert axes == linen_axes(scan_axis)
    assert_runs_packed(apply, packed, TOKENS[:, :1], ops=LINEN_OPS, fused=LINEN_FUSED)

    step, logits = jax.jit(jbs.intercept(apply)), []
    for token in np.split(TOKENS, TOKENS.shape[1], axis=1):
        last, updates = step(packed, token)
        logits, packed = [*logits, last], packed | updates
    whole = LinenTransformer(scan_axis=scan_axis).apply
    assert_close(np.concatenate(logits, axis=1), exact(whole, {"params": packed["params"]}, TOKENS))


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, key):
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=key)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, use_value_bias=True, use_output_bias=True, key=key)
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, depth=1, activation=jax.nn.gelu, key=key)
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, use_bias=False, key=key)

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        x += self.attention(x, x, x, mask=jnp.tri(len(tokens), dtype=bool))
        x += jax.vmap(self.mlp)(jax.vmap(self.norm)(x))
        return jax.vmap(self.head)(x)


EQUINOX_FUSED = [{"div"}, set(), BIAS, BIAS, GELU, BIAS, set()]


def equinox_forward(model, tokens):
    return jax.vmap(model)(tokens)


@pytest.fixture
def equinox_model(rng):
    types = eqx.filter_eval_shape(EquinoxTransformer, jax.random.key(0))
    return randomized(rng, types)


def test_equinox(equinox_model):
    packed, axes = packed_everywhere(equinox_forward, equinox_model, TOKENS)
    layers = [*(f"attention/{name}_proj" for name in ("query", "key", "value", "output")), "mlp/layers/0"]
    assert axes == {f"{layer}/weight": -1 for layer in (*layers, "mlp/layers/1", "head")}
    assert packed.mlp.activation is jax.nn.gelu
    logits = eqx.filter_jit(jbs.intercept(equinox_forward))(packed, TOKENS)
    assert_close(logits, exact(equinox_forward, packed, TOKENS))
    assert_runs_packed(equinox_forward, packed, TOKENS, ops=["matmul"] * 7, fused=EQUINOX_FUSED)


@pytest.mark.slow
def test_equinox_with_a_tied_head_and_vmap_outside(equinox_model):
    def call(model, tokens):
        return eqx.tree_at(lambda model: model.head.weight, model, model.embed.weight)(tokens)

    assert not is_quantized(jbs.quantize_params(call, equinox_model, TOKENS[0], format="nvfp4").embed.weight)
    packed, axes = packed_everywhere(call, equinox_model, TOKENS[0])
    assert (axes["embed/weight"], "head/weight" in axes) == (-1, False)
    logits = eqx.filter_jit(jax.vmap(jbs.intercept(call), in_axes=(None, 0)))(packed, TOKENS)
    assert_close(logits, exact(jax.vmap(call, in_axes=(None, 0)), packed, TOKENS))
    assert_runs_packed(call, packed, TOKENS[0], ops=["take", *["matmul"] * 7], fused=EQUINOX_FUSED)


@pytest.mark.slow
def test_equinox_gradients(equinox_model):
    packed = jbs.quantize_params(equinox_forward, equinox_model, TOKENS, format="nvfp4")
    assert_gradients_close(equinox_forward, packed, TOKENS)


@pytest.mark.thorough
def test_linen_calibrates(rng):
    model = LinenTransformer(scan_axis=1, remat=True, is_boxed=True)
    assert_calibrates(model.apply, linen_variables(rng, model), 7 * LAYERS)


@pytest.mark.thorough
def test_equinox_calibrates(equinox_model):
    assert_calibrates(equinox_forward, equinox_model, 7)
