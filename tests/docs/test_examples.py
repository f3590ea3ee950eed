"""The scripts in examples/ and the pages' examples run."""

import functools
import re
import shutil
import sys

import demo
import jax
import lora
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.rocm import compiler
from support import doc_pages, tiny_models
from support.oracles.ragged_oracle import as_stored, causal
from support.paths import FIXTURES

GPT_OSS = FIXTURES / "checkpoints/gpt_oss"


def test_the_demo_takes_a_quantized_checkpoint_as_it_is():
    assert list(demo.load(str(GPT_OSS), "nvfp4")) == ["mxfp4"]


def test_the_lora_example_learns_and_saves(tmp_path, monkeypatch, capsys, on_cpu):
    source = tiny_models.add_tokenizer(tiny_models.write(tmp_path / "model", "llama"))
    monkeypatch.setattr(sys, "argv", ["lora.py", str(source), "--length", "16", "--out", str(tmp_path / "adapter")])
    lora.main()
    before, after = map(float, re.findall(r"perplexity.*: (\S+)", capsys.readouterr().out))
    assert after < 0.9 * before
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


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


@pytest.mark.parametrize("page", [page for page in doc_pages.PAGES if doc_pages.examples(page, on_real_model=True)])
def test_the_examples_on_a_language_model(page, tmp_path, monkeypatch, capsys, on_cpu):
    """A tiny model stands in for the real one, on which test_demo.py runs them."""
    monkeypatch.setattr(jax, "make_mesh", functools.partial(jax.make_mesh, devices=jax.devices("cpu")))
    monkeypatch.chdir(tmp_path)
    tiny_models.add_tokenizer(tiny_models.write(tmp_path / doc_pages.REAL_MODEL, "llama", num_hidden_layers=1))
    doc_pages.run(page, on_real_model=True)
    assert capsys.readouterr().out.strip()
