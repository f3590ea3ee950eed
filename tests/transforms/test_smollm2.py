"""SmolLM2 in plain JAX, under `intercept`, equals the package's own model, which is written around `matmul`."""

import functools
import sys

import jax.numpy as jnp
import numpy as np
import plain_jax
import pytest

import jax_blockscale as jbs
from support import doc_pages, real_model
from support.intercepted import assert_packed

pytestmark = pytest.mark.model

TOKENS = np.load(plain_jax.TOKENS)[:1, :128]


@pytest.fixture(scope="module")
def source():
    return real_model.folder()


def values(weight):
    return np.asarray(jbs.dequantize(weight, jnp.float32))


def assert_same_weights(stacks, blocks):
    """Compares the stacked weights with those of our model's blocks, which join q, k and v, and gate and up."""
    w = {name: values(stacks[name]) for name in ("q", "k", "v", "out", "gate", "up", "down")}
    for name in "qk":  # our model interleaves the halves of each head
        w[name] = w[name].reshape(*w[name].shape[:2], -1, 2, 32).swapaxes(-1, -2).reshape(w[name].shape)
    for index, block in enumerate(blocks):
        for layer, expected in (
            (block.attention.qkv, np.concatenate([w[name][index] for name in "qkv"], axis=1)),
            (block.attention.out, w["out"][index]),
            (block.mlp.gate_up, np.stack([w["gate"][index], w["up"][index]], axis=-1)),
            (block.mlp.down, w["down"][index]),
        ):
            kernel = values(layer.kernel.get_value())
            assert np.array_equal(kernel, expected.reshape(kernel.shape))


@pytest.mark.parametrize(
    ("format", "rule"),
    [
        pytest.param("mxfp4", "rceil", marks=pytest.mark.slow),
        pytest.param("mxfp8", "mse", marks=pytest.mark.thorough),
    ],
)
def test_the_perplexity_is_our_own_models(source, format, rule, on_cpu):
    """NVFP4 would differ, since our model gives the matrices that it joins one tensor scale."""
    ours = doc_pages.imported("jax_blockscale.models").load(source, format=format, scale_rule=rule, dtype=jnp.float32)
    config, params = plain_jax.load(source)
    model = functools.partial(plain_jax.model, config)
    packed = jbs.quantize_params(model, params, TOKENS[0], format=format, scale_rule=rule)

    assert packed["embedding"] is params["embedding"]
    assert_same_weights(packed["layers"], ours.decoder.blocks)
    assert_packed(jbs.explain(jbs.intercept(model), packed, TOKENS[0]), *["matmul"] * 7)
    perplexity = plain_jax.perplexity(jbs.intercept(model), packed, TOKENS)
    assert perplexity == pytest.approx(ours.perplexity(TOKENS), rel=1e-4)


@pytest.mark.thorough
def test_the_script_prints_sizes_and_perplexities(source, tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "tokens.npy", TOKENS)
    monkeypatch.setattr(plain_jax, "TOKENS", tmp_path / "tokens.npy")
    monkeypatch.setattr(plain_jax, "MODEL", source)
    monkeypatch.setattr(sys, "argv", ["plain_jax.py", "--scale-rule", "nearest"])
    plain_jax.main()
    sizes, _, perplexities = zip(*(line.split()[-3:] for line in capsys.readouterr().out.splitlines()), strict=True)
    assert sizes == ("269", "118", "77")
    plain, packed, with_embedding = map(float, perplexities)
    assert plain < packed < with_embedding < 1.6 * plain
