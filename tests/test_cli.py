import re
import subprocess
import sys

import checkpoint_files as files
import numpy as np
import oracle
import pytest
from checkpoint_files import BF16, FIXTURES

import jax_blockscale as jbs
from jax_blockscale.checkpoints.stored import Stored
from jax_blockscale.cli.main import main

LINEAR = ["layers.0.mlp.gate_proj.weight", "layers.0.self_attn.q_proj.weight", "blk.0.attn_output.weight"]
SENSITIVE = [
    *("model.embed_tokens.weight", "lm_head.weight", "layers.0.mlp.gate.weight", "layers.0.mlp.router.weight"),
    *("layers.0.q_norm.weight", "token_embd.weight", "output.weight", "blk.0.ffn_gate_inp.weight", "layers.0.table"),
]


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        """Gives the rows of its output, or if it is to fail, its error."""
        try:
            assert main([str(argument) for argument in arguments]) == code
        except SystemExit as exit:
            assert exit.code == code  # noqa: PT017
        out, err = capsys.readouterr()
        assert code != 1 or (err.startswith("jax-blockscale: error: ") and err.count("\n") == 1)
        return err if code else {cells[0]: cells[1:] for line in out.splitlines() if (cells := re.split("  +", line))}

    return run


@pytest.fixture
def source(tmp_path, rng):
    tensors = {name: rng.normal(size=(8, 64)).astype(BF16) for name in LINEAR + SENSITIVE}
    tensors |= {"experts": rng.normal(size=(2, 8, 64)).astype(BF16), "bias": np.ones(8, np.float32)}
    folder = files.write(tmp_path / "source", tensors, model_type="llama")
    for name in "tokenizer.json", "generation_config.json", "pytorch_model.bin":
        (folder / name).write_text(name)
    return folder


def quantized(folder):
    return {name: q for name, q in jbs.load(folder).items() if isinstance(q, jbs.QuantizedArray)}


def relative_error(q, x):
    return f"{np.linalg.norm(oracle.values(q) - oracle.values(x)) / np.linalg.norm(oracle.values(x)):.2%}"


def test_info_needs_no_extra():
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); sys.argv[1:] = ['info'];"
        "runpy.run_module('jax_blockscale', run_name='__main__')"
    )
    blocked = ["flax", "gguf", "huggingface_hub", "rich", "safetensors", "cuda"]
    result = subprocess.run([sys.executable, "-c", script, *blocked], capture_output=True, text=True, check=True)
    assert re.search(r"^jax +0\.\d+.*^devices +\d+ x .*^kernels +\w+", result.stdout, re.MULTILINE | re.DOTALL)


def test_info_says_what_to_install(run, monkeypatch, on_cpu):
    monkeypatch.setattr("jax_blockscale.cli.info._version", lambda package: None if package == "flax" else "1")
    rows = run("info")
    assert (rows["flax"], rows["kernels"]) == (["not installed"], ["cpu"])
    assert rows["to install"] == ["pip install 'jax-blockscale[flax]' for the Flax layers"]


def test_help_and_wrong_arguments(run):
    for command in [], ["info"], ["inspect"], ["quantize"]:
        assert next(iter(run(*command, "--help"))).startswith(" ".join(["usage: jax-blockscale", *command]))
    assert "COMMAND" in run(code=2)
    assert "'int4' is not a format; use one of mxfp4" in run("quantize", "a", "b", "-f", "int4", code=2)
    assert "does not apply to nvfp4" in run("quantize", "a", "b", "-f", "nvfp4", "--scale-rule", "floor", code=2)


def test_inspect_reads_only_headers(run, monkeypatch):
    monkeypatch.setattr(Stored, "read", lambda self: pytest.fail("read"))
    rows = run("inspect", FIXTURES / "gpt_oss")
    assert rows["model.layers.0.mlp.experts.down_proj"] == ["mxfp4", "4 x 96 x 160", "32.6 kB"]
    assert rows["lm_head.weight"] == ["bfloat16", "64 x 96", "12.3 kB"]
    assert rows["mxfp4"] == ["4", "368,640", "195.8 kB", "4.25"]
    assert list(run("inspect", "--summary", FIXTURES / "gpt_oss")) == ["format", "bfloat16", "mxfp4", "total"]


def test_names_are_shown_as_text(run, tmp_path):
    name, shown = "[red]\x1b[2J\n.weight", r"[red]\x1b[2J\n.weight"
    assert shown in run("inspect", files.write(tmp_path, {name: np.ones(1)}))
    assert "\x1b" not in run("inspect", files.write(tmp_path, {f"{name}_scale": np.ones(1)}), code=1)
    assert "no file or folder" in run("inspect", tmp_path / "absent", code=1)


def test_quantize(run, source, tmp_path):
    rows = run("quantize", source, tmp_path / "out", "--format", "NVFP4", "--scale-rule", "mse")
    before = jbs.load(source)
    expected = before | {name: jbs.quantize(before[name], "nvfp4", scale_rule="mse") for name in LINEAR}
    files.assert_same(jbs.load(tmp_path / "out"), expected)
    for name in LINEAR:
        assert rows[name] == ["8 x 64", "1.0 kB", "320 B", relative_error(expected[name], before[name])]

    config = files.config(tmp_path / "out")
    assert (config["model_type"], config["quantization_config"]["format"]) == ("llama", "nvfp4-pack-quantized")
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert written.keys() == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert written["tokenizer.json"] == b"tokenizer.json"


def test_patterns_and_quantizing_again(run, source, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run("quantize", source, first, "-f", "mxfp8", "--include", "experts", "--include", "lm_*")
    assert quantized(first).keys() == {"experts", "lm_head.weight"}
    rows = run("quantize", first, second, "-f", "mxfp4", "--exclude", "*.mlp.*", "--exclude", "blk.*")
    old, new = quantized(first), quantized(second)
    assert {name: q.format for name, q in new.items()} == {
        "experts": "mxfp4",
        LINEAR[1]: "mxfp4",
        "lm_head.weight": "mxfp8_e4m3",
    }
    oracle.assert_same_bytes(new["experts"], jbs.quantize(jbs.dequantize(old["experts"]), "mxfp4"))
    oracle.assert_same_bytes(new["lm_head.weight"], old["lm_head.weight"])
    assert rows["experts"][-1] == relative_error(new["experts"], old["experts"])


def test_quantize_refuses(run, source, tmp_path):
    before, out = files.read(source), tmp_path / "out"
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "model.safetensors").symlink_to(source / "model.safetensors")
    for arguments, message in [
        ((source, tmp_path / "link", "--overwrite"), "holds the source"),
        ((source / "model.safetensors", source, "--overwrite"), "holds the source"),
        ((tmp_path / "linked", source, "--overwrite"), "holds the source"),
        ((source, tmp_path), "is not empty"),
        ((source, out, "--include", "bias"), "'bias' matches no floating-point matrix"),
        ((source, out, "--exclude", "mlp"), "'mlp' matches no tensor"),
        ((source, out, "--exclude", "*"), "nothing to quantize"),
    ]:
        assert message in run("quantize", *arguments, "-f", "mxfp4", code=1)
    files.assert_same(files.read(source), before)

    files.write(source, {"up.weight": np.full((8, 64), np.inf, BF16)})
    assert "up.weight: it holds NaN or infinity" in run("quantize", source, out, "-f", "mxfp4", code=1)
    assert not list(out.iterdir())
