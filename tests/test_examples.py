"""The example models give transformers' logits, decode as they prefill, and take adapters."""

import json
import pathlib
import shutil

import demo
import gpt_oss
import jax
import jax.numpy as jnp
import llama
import lora
import numpy as np
import optax
import pytest
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.nnx import QuantizedParam

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
GPT_OSS = FIXTURES / "checkpoints/gpt_oss"
SCALED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
# A checkpoint, and changes to its config.
FAMILY = {
    "llama3": (
        "compressed_tensors_nvfp4",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "qwen3": ("fp8_block", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "mistral": ("modelopt_nvfp4", {"model_type": "mistral", "sliding_window": 5}),
}


@pytest.fixture(scope="module")
def reference():
    return dict(np.load(GPT_OSS / "logits.npz"))


def changed(folder, checkpoint, changes):
    shutil.copytree(FIXTURES / "checkpoints" / checkpoint, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def test_gpt_oss_in_float32(reference, on_cpu):
    logits = gpt_oss.load(GPT_OSS, dtype=jnp.float32)(reference["tokens"])
    np.testing.assert_allclose(logits, reference["logits"], rtol=0, atol=1e-5)


def decoded(model, tokens, cache_format):
    """Logits, two tokens at a time."""

    @jax.jit
    def step(model, tokens, caches):
        hidden, caches = model.hidden(tokens, caches)
        return model.head(model.norm(hidden)), caches

    caches, logits = model.empty_caches(1, 2, 22, cache_format), []
    assert [cache.capacity for cache in caches] == [10, 24]
    for pair in np.split(tokens, 12, axis=1):
        some, caches = step(model, pair, caches)
        logits.append(some)
    return np.concatenate(logits, axis=1)


def test_gpt_oss_decodes_past_its_window_in_bfloat16(reference):
    errors = decoded(gpt_oss.load(GPT_OSS), reference["tokens"], None) - reference["logits"]
    assert (np.linalg.norm(errors, axis=-1) < 0.01 * np.linalg.norm(reference["logits"], axis=-1)).all()


@pytest.mark.thorough
def test_a_quantized_cache_only_rounds_the_keys_and_values(reference, on_cpu, monkeypatch):
    def on_rounded(query, key, value, compute, attend=jbs.dot_product_attention, **options):
        return attend(query, jbs.fake_quantize(key, "mxfp8"), jbs.fake_quantize(value, "mxfp8"), **options)

    model = gpt_oss.load(GPT_OSS, dtype=jnp.float32)
    monkeypatch.setattr(jbs, "dot_product_attention", on_rounded)
    model.set_attributes(compute="patched")  # so that `jit` traces its blocks anew
    expected = model(reference["tokens"])
    np.testing.assert_allclose(decoded(model, reference["tokens"], "mxfp8"), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["llama3", "qwen3", pytest.param("mistral", marks=pytest.mark.thorough)])
def test_the_llama_family_in_float32(tmp_path, name, on_cpu):
    expected = np.load(FIXTURES / "llama_logits.npz")
    logits = llama.load(changed(tmp_path, *FAMILY[name]), dtype=jnp.float32)(expected["tokens"])
    np.testing.assert_allclose(logits, expected[name], rtol=0, atol=2e-6)


def test_generate_gives_the_likeliest_tokens_until_the_end_token(tmp_path):
    model = llama.load(changed(tmp_path, "compressed_tensors_mxfp4", {"eos_token_id": None}))
    tokens = [3, 1, 4, *model.generate([3, 1, 4], 5, cache_format=None)]
    logits = np.asarray(model(np.array([tokens]))[0, 2:-1])
    np.testing.assert_allclose(logits[np.arange(5), tokens[3:]], logits.max(axis=-1), atol=0.005)

    ending = llama.load(changed(tmp_path, "compressed_tensors_mxfp4", {"eos_token_id": [tokens[3]]}))
    assert list(ending.generate([3, 1, 4], 5, cache_format=None)) == []


def test_the_demo_takes_a_quantized_checkpoint_as_it_is():
    assert list(demo.load(str(GPT_OSS), "nvfp4")) == ["mxfp4"]


def test_adapters_learn_and_the_packed_weights_stay():
    model, tokens = llama.load(FIXTURES / "checkpoints/compressed_tensors_mxfp4"), np.arange(16).reshape(2, 8)
    frozen = jax.tree.leaves(jax.tree.map(np.asarray, nnx.state(model, QuantizedParam, nnx.Param)))
    lora.adapt(model, 4, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)
    losses = [lora.train_step(model, optimizer, tokens) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]
    adapters, *rest = nnx.state(model, nnx.LoRAParam, QuantizedParam, nnx.Param)
    assert len(jax.tree.leaves(adapters)) == 8
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(rest), frozen)
