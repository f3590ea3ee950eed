"""examples/demo.py runs a real model on packed weights, on the GPU where there is one."""

import functools
import os
import re
import subprocess
import sys

import demo
import jax
import lora
import numpy as np
import pytest

from jax_blockscale import models
from jax_blockscale.cli.main import main
from support import doc_pages, real_model
from support.paths import FIXTURES

TOKENS = np.load(FIXTURES / "smollm2_tokens.npy")


def run_demo(*arguments, **environment):
    command = [sys.executable, demo.__file__, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def source():
    return real_model.folder()


@pytest.mark.model
@pytest.mark.thorough
@pytest.mark.parametrize(("format", "torchao"), [("nvfp4", 13.79), (None, 11.62), ("mxfp8", 11.83), ("mxfp4", 17.24)])
def test_perplexity_agrees_with_torchao(source, format, torchao):
    rule = {"nvfp4": "nearest", None: None}.get(format, "rceil")
    assert models.load(source, format=format, scale_rule=rule).perplexity(TOKENS) == pytest.approx(torchao, rel=0.015)


@pytest.mark.model
@pytest.mark.thorough
def test_perplexity_with_fp8_attention(source):
    model = models.load(source)
    exact = np.exp(lora.loss(model, TOKENS[:2]))
    model.set_attributes(compute="fp8")
    rounded = np.exp(lora.loss(model, TOKENS[:2]))
    assert rounded != exact
    assert rounded < 1.02 * exact


@pytest.mark.model
@pytest.mark.slow
def test_the_demo_answers_and_reports(source):
    result = run_demo(source, "--prompt", "What is the capital of France?", "--tokens", 12, "--sequences", 1)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    assert re.search(r"212\.3 MB +61\.0 MB \(71% saved\)", result.stdout)
    assert re.search(r"Perplexity +\d+\.\d\d +\d+\.\d\d", result.stdout)
    assert re.search(r"Kernel: (cpu|sm80|sm90) \(120 matmuls", result.stdout)


@pytest.mark.model
@pytest.mark.slow
def test_the_readmes_command_answers(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["generate", doc_pages.REAL_MODEL, "What is the capital of France?", "--format", "nvfp4"]
    assert main([*command, "--stop", "."]) == 0
    assert capsys.readouterr().out == "The capital of France is Paris\n"


def test_without_a_network_it_says_so_and_runs_the_built_in_example(tmp_path):
    result = run_demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "Could not download" in result.stdout
    assert re.search(r"Error of the output +- +9\.\d%", result.stdout)


def test_a_folder_that_holds_no_usable_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    result = run_demo(tmp_path)
    assert result.returncode == 1
    assert 'model_type="gpt2"' in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.model
@pytest.mark.thorough
@pytest.mark.parametrize("page", [page for page in doc_pages.PAGES if doc_pages.examples(page, on_real_model=True)])
def test_the_pages_generate_text(source, page, tmp_path, monkeypatch, capsys, on_cpu):
    (folder := tmp_path / doc_pages.REAL_MODEL).parent.mkdir()
    folder.symlink_to(source)
    monkeypatch.setattr(jax, "make_mesh", functools.partial(jax.make_mesh, devices=jax.devices("cpu")))
    monkeypatch.chdir(tmp_path)  # where the hub id names a folder
    doc_pages.run(page, on_real_model=True)
    assert "Paris" in capsys.readouterr().out
