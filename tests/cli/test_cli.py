"""`jax-blockscale` explains its arguments, and its `info` and `inspect` commands report what they find."""

import re
import subprocess
import sys

import numpy as np
import pytest

from jax_blockscale.checkpoints.files.stored import Stored
from support import checkpoint_files
from support.checkpoint_files import FIXTURES


def test_info_needs_no_extra():
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); sys.argv[1:] = ['info'];"
        "runpy.run_module('jax_blockscale', run_name='__main__')"
    )
    blocked = ["flax", "gguf", "huggingface_hub", "jinja2", "rich", "safetensors", "tokenizers", "cuda"]
    result = subprocess.run([sys.executable, "-c", script, *blocked], capture_output=True, text=True, check=True)
    assert re.search(r"^jax +0\.\d+.*^devices +\d+ x .*^kernels +\w+", result.stdout, re.MULTILINE | re.DOTALL)


def test_info_says_what_to_install(run, monkeypatch, on_cpu):
    monkeypatch.setattr("jax_blockscale.cli.info._version", lambda package: None if package == "flax" else "1")
    rows = run("info")
    assert (rows["flax"], rows["kernels"]) == (["not installed"], ["cpu"])
    assert rows["to install"] == ["pip install 'jax-blockscale[flax]' for the Flax layers"]


def test_help_and_wrong_arguments(run):
    for command in [], ["info"], ["inspect"], ["quantize"], ["generate"], ["eval"]:
        assert next(iter(run(*command, "--help"))).startswith(" ".join(["usage: jax-blockscale", *command]))
    assert "COMMAND" in run(code=2)
    assert "'int4' is not a format; use one of mxfp4" in run("quantize", "a", "b", "-f", "int4", code=2)
    assert "does not apply to nvfp4" in run("quantize", "a", "b", "-f", "nvfp4", "--scale-rule", "floor", code=2)
    assert "'big' is not a positive size" in run("quantize", "a", "b", "-f", "nvfp4", "--max-shard-size", "big", code=2)


def test_inspect_reads_only_headers(run, monkeypatch):
    monkeypatch.setattr(Stored, "read", lambda self: pytest.fail("read"))
    rows = run("inspect", FIXTURES / "gpt_oss")
    assert rows["model.layers.0.mlp.experts.down_proj"] == ["mxfp4", "4 x 96 x 160", "32.6 kB"]
    assert rows["lm_head.weight"] == ["bfloat16", "64 x 96", "12.3 kB"]
    assert rows["mxfp4"] == ["4", "368,640", "195.8 kB", "4.25"]
    assert list(run("inspect", "--summary", FIXTURES / "gpt_oss")) == ["format", "bfloat16", "mxfp4", "total"]


def test_names_are_shown_as_text(run, tmp_path):
    name, shown = "[red]\x1b[2J\n.weight", r"[red]\x1b[2J\n.weight"
    assert shown in run("inspect", checkpoint_files.write(tmp_path, {name: np.ones(1)}))
    assert "\x1b" not in run("inspect", checkpoint_files.write(tmp_path, {f"{name}_scale": np.ones(1)}), code=1)
    assert "no file or folder" in run("inspect", tmp_path / "absent", code=1)
