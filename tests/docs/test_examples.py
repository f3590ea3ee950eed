"""The example models give transformers' logits, decode as they prefill and take adapters; the pages' examples run."""

import functools
import json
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
from jax_blockscale.backends.rocm import compiler
from jax_blockscale.nnx import QuantizedParam
from support import doc_pages
from support.oracles.ragged_oracle import as_stored, causal
from support.paths import FIXTURES

GPT_OSS = FIXTURES / "checkpoints/gpt_oss"
SCALED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
# Each model is a checkpoint with changes to its config.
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
    """Returns the logits of `tokens`, decoded two at a time."""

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


# These pages name the back end of a card that is seldom present, so their examples are only planned.
PAGES_OF_CARDS = {
    "docs/hardware/gpus.md": "sm120",
    "docs/hardware/sm100.md": "sm100",
    "docs/hardware/gfx950.md": "gfx950",
}
# A page's examples must leave finite arrays behind, and these pages' must also pass a check.
OUTCOMES = {
    "README.md": lambda names, printed: "w=nvfp4[1024,1024] prepared=True" in printed,
    "docs/guide/attention.md": lambda names, _: names["cache"].lengths.tolist() == [16],
    "docs/guide/checkpoints.md": lambda names, _: jbs.load("out").keys() == names["params"].keys(),
    "docs/guide/flax.md": lambda names, _: (names["y"].shape, *names["attention"].cache.lengths) == ((16, 512), 21),
    "docs/guide/serving.md": lambda names, _: served_as_one_by_one(names),
    "docs/guide/sharding.md": lambda names, _: names["y"].sharding.spec == jax.P("data", "model"),
}


def served_as_one_by_one(names):
    """Tells whether the page's server gave each request the greedy tokens of attention with no pool and no batch."""
    embeddings = np.asarray(names["embeddings"], np.float64)
    keys, _ = as_stored(names["pool"], names["embeddings"][:, None], names["embeddings"][:, None])

    def is_greedy(request):
        tokens = request.tokens
        out = causal(embeddings[tokens, None], keys[tokens], keys[tokens]).out[0, :, 0]
        logits = (out @ np.asarray(names["head"], np.float64))[-1 - names["NEW_TOKENS"] : -1]
        chosen = np.take_along_axis(logits, np.array(tokens[-names["NEW_TOKENS"] :])[:, None], axis=1)
        return (chosen >= logits.max(axis=1, keepdims=True) - 1e-4).all()

    are_pages_free = not names["owners"].any()
    return len(names["finished"]) == 5 and all(map(is_greedy, names["finished"])) and are_pages_free


def pages_that_run():
    for page in doc_pages.PAGES:
        if page not in PAGES_OF_CARDS and (code := "".join(doc_pages.examples(page))):
            yield pytest.param(page, marks=[pytest.mark.nvrtc] * ('target="sm' in code))


@pytest.mark.parametrize("page", list(pages_that_run()))
def test_the_examples_of_a_page(page, tmp_path, monkeypatch, capsys, on_cpu):
    monkeypatch.setattr(jax, "make_mesh", functools.partial(jax.make_mesh, devices=jax.devices("cpu")))
    monkeypatch.chdir(tmp_path)  # where these hub ids name the tiny checkpoint
    for hub_id in "openai/gpt-oss-20b", "openai/gpt-oss-120b":
        shutil.copytree(GPT_OSS, hub_id)
    names = doc_pages.run(page)
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in names.values() if isinstance(x, jax.Array))
    assert page not in OUTCOMES or OUTCOMES[page](names, capsys.readouterr().out)


@pytest.mark.nvrtc
@pytest.mark.parametrize(("page", "target"), PAGES_OF_CARDS.items())
def test_the_examples_for_other_cards(page, target, monkeypatch):
    monkeypatch.setattr(compiler, "unavailable", lambda: None)
    monkeypatch.setattr(compiler, "code_object", lambda source: b"")  # tests/backends/rocm runs the compiler
    report = jbs.explain(lambda: doc_pages.run(page)["y"], target=target)[-1]
    assert (report.op, report.implementation, report.config["prepared"]) == ("matmul", target, True)
    assert report.config["tensor_cores"] != "bf16"
