"""A transformer made of NNX's stock layers runs on packed weights, with its code unchanged."""

import jax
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

try:
    from flax import nnx
except Exception as error:
    if jax.__version_info__ < (0, 12, 2):
        raise
    pytest.skip(f"flax.nnx cannot be imported beside jax {jax.__version__}: {error!r}", allow_module_level=True)


class Block(nnx.Module):
    def __init__(self, rngs, dropout):
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
        # A float32 rate draws the same mask in the float64 oracle.
        self.dropout = nnx.Dropout(np.float32(dropout), rngs=rngs if dropout else None)

    def __call__(self, x):
        x += self.attention(x, mask=None if self.attention.decode else nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))


class Transformer(nnx.Module):
    def __init__(self, rngs, is_stacked, dropout):
        self.embed, self.is_stacked = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), is_stacked
        self.embed.dtype = None  # so that it follows its table, to float64 in the oracle
        if is_stacked:
            self.layers = nnx.vmap(lambda rngs: Block(rngs, dropout))(rngs.split(LAYERS))
        else:
            self.layers = nnx.List([Block(rngs, dropout)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        if self.is_stacked:
            x = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)
        else:
            x = self.layers[0](x)
        return self.embed.attend(x)


def make_model(rng, is_stacked=False, dropout=0.0):
    def make():
        return Transformer(nnx.Rngs(0), is_stacked, dropout)

    # Only dropout's keys need values, and without them no initializer is compiled.
    return randomized(rng, nnx.jit(make)() if dropout else nnx.eval_shape(make))


def forward(model, tokens):
    return model(tokens)


def blocked_axes(is_stacked):
    layer = {f"attention/{name}": -3 for name in ("query", "key", "value")}
    layer |= {"attention/out": (-3, -2), "up": -2, "down": -2}
    prefix = "layers" if is_stacked else "layers/0"
    return {"embed/embedding": -1} | {f"{prefix}/{name}/kernel": axis for name, axis in layer.items()}


OPS = ["take", *["matmul"] * 7]
FUSED = [BIAS, BIAS, BIAS, BIAS, GELU, BIAS, set()]
STACKS = [False, pytest.param(True, marks=pytest.mark.slow)]


@pytest.mark.parametrize("is_stacked", STACKS)
def test_the_model_as_the_first_argument(rng, is_stacked):
    model = make_model(rng, is_stacked)
    packed, axes = packed_everywhere(forward, model, TOKENS)
    assert axes == blocked_axes(is_stacked)
    assert isinstance(packed, Transformer)
    assert not any(map(is_quantized, jax.tree.leaves(model, is_quantized)))
    assert_close(nnx.jit(jbs.intercept(forward))(packed, TOKENS), exact(forward, packed, TOKENS))
    assert_runs_packed(forward, packed, TOKENS, ops=OPS, fused=FUSED)


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", STACKS)
def test_split_and_merge(rng, is_stacked):
    graph, state = nnx.split(make_model(rng, is_stacked))

    def apply(state, tokens):
        return nnx.merge(graph, state)(tokens)

    packed, axes = packed_everywhere(apply, state, TOKENS)
    assert axes == blocked_axes(is_stacked)
    assert_close(jax.jit(jbs.intercept(apply))(packed, TOKENS), exact(apply, packed, TOKENS))
    assert_runs_packed(apply, packed, TOKENS, ops=OPS, fused=FUSED)


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", STACKS)
def test_gradients(rng, is_stacked):
    packed = jbs.quantize_params(forward, make_model(rng, is_stacked), TOKENS, format="nvfp4")
    assert not is_quantized(packed.embed.embedding.get_value())
    assert_gradients_close(forward, packed, TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", STACKS)
def test_dropout_draws_a_new_mask_in_each_call(rng, is_stacked):
    packed, _ = packed_everywhere(forward, make_model(rng, is_stacked, dropout=0.25), TOKENS)
    step, logits = nnx.jit(jbs.intercept(forward)), []
    for _ in range(2):
        expected = exact(forward, packed, TOKENS)
        logits.append(step(packed, TOKENS))
        assert_close(logits[-1], expected)
    assert not np.allclose(*logits, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", STACKS)
def test_decoding_updates_the_callers_cache(rng, is_stacked):
    packed, _ = packed_everywhere(forward, make_model(rng, is_stacked), TOKENS)
    expected = exact(forward, packed, TOKENS)

    def init_cache(layer):
        layer.attention.init_cache((*TOKENS.shape, WIDTH))

    layer = packed.layers if is_stacked else packed.layers[0]
    (nnx.vmap(init_cache) if is_stacked else init_cache)(layer)
    packed.set_attributes(decode=True)
    assert_runs_packed(forward, packed, TOKENS[:, :1], ops=OPS, fused=FUSED)

    step = nnx.jit(jbs.intercept(forward))
    logits = [step(packed, token) for token in np.split(TOKENS, TOKENS.shape[1], axis=1)]
    assert_close(np.concatenate(logits, axis=1), expected)
    np.testing.assert_array_equal(layer.attention.cache_index[...], TOKENS.shape[1])


@pytest.mark.slow
def test_calibration(rng):
    assert_calibrates(forward, make_model(rng, is_stacked=True), 6 * LAYERS)
