"""`Model.save` writes what the `quantize` command does, and keeps whatever the model has or has not changed."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.cli.main import main
from support import checkpoint_files, tiny_models
from support.checkpoint_files import FIXTURES

TOKENS = tiny_models.tokens(1, 8)

pytestmark = pytest.mark.usefixtures("on_cpu")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("family", "dtype", "format"),
    [
        ("qwen2", jnp.float32, "nvfp4"),
        ("deepseek_v3", jnp.bfloat16, "nvfp4"),
        ("llama", jnp.bfloat16, "fp8_128x128"),
        ("qwen3_moe", jnp.float16, "mxfp4"),
        pytest.param("gemma3_text", jnp.bfloat16, "fp8_row", marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", jnp.bfloat16, "mxfp8", marks=pytest.mark.thorough),
    ],
)
def test_the_files_are_the_commands_byte_for_byte(family, dtype, format, tmp_path):
    source = tiny_models.add_tokenizer(tiny_models.write(tmp_path / "source", family, dtype))
    assert main(["quantize", str(source), str(tmp_path / "command"), "--format", format]) == 0
    models.load(source, format=format).save(tmp_path / "model")
    assert files(tmp_path / "model") == files(tmp_path / "command")


def test_a_checkpoint_in_another_format_is_converted_as_the_command_does(tmp_path):
    source = FIXTURES / "modelopt_nvfp4"
    assert main(["quantize", str(source), str(tmp_path / "command"), "--format", "mxfp8"]) == 0
    models.load(source, format="mxfp8").save(tmp_path / "model")
    assert files(tmp_path / "model") == files(tmp_path / "command")


@pytest.mark.parametrize("name", ["gpt_oss", "fp8_block", "modelopt_nvfp4"])
def test_an_unchanged_model_keeps_every_tensor(name, tmp_path):
    models.load(FIXTURES / name).save(tmp_path)
    checkpoint_files.assert_same(jbs.load(tmp_path), jbs.load(FIXTURES / name))


@pytest.mark.parametrize(
    ("family", "format"), [("gpt_oss", "mxfp4"), ("gpt_oss", "nvfp4"), ("qwen3_moe", "fp8_128x128")]
)
def test_stacked_experts_come_back(family, format, tmp_path, caplog):
    tensors = jbs.load(source := tiny_models.write(tmp_path / "source", family))
    if family == "qwen3_moe":
        experts = "model.layers.1.mlp.experts"
        gate, up, down = (
            jnp.stack([tensors.pop(f"{experts}.{index}.{name}_proj.weight") for index in range(4)])
            for name in ("gate", "up", "down")
        )
        jbs.save(source, tensors | {f"{experts}.gate_up_proj": jnp.hstack([gate, up]), f"{experts}.down_proj": down})
    model = models.load(source, format=lambda name, _: format if "experts" in name else None)
    model.save(tmp_path / "saved")
    assert {x.format for x in jbs.load(tmp_path / "saved").values() if x.ndim == 3} == {format}
    assert ("only jax_blockscale can read" in caplog.text) == (format == "nvfp4")
    np.testing.assert_array_equal(models.load(tmp_path / "saved")(TOKENS), model(TOKENS))


def test_trained_values_are_saved_and_the_source_is_not_written_over(tmp_path):
    source = tiny_models.write(tmp_path / "source", "llama")
    model, before = models.load(source), files(source)
    model.decoder.blocks[1].mlp_norm.gain[...] *= 2
    model.decoder.blocks[0].attention.qkv.kernel[...] *= 2
    model.save(tmp_path / "saved", max_shard_size="200kB")
    assert "model.safetensors.index.json" in files(tmp_path / "saved")
    np.testing.assert_array_equal(models.load(tmp_path / "saved")(TOKENS), model(TOKENS))

    with pytest.raises(ValueError, match="holds the source"):
        model.save(source)
    assert files(source) == before
    shutil.rmtree(source)
    with pytest.raises(FileNotFoundError, match="source"):
        model.save(tmp_path / "again")


def test_another_checkpoint_is_neither_lost_nor_mixed_in(tmp_path):
    first = models.load(tiny_models.add_tokenizer(tiny_models.write(tmp_path / "first", "llama")))
    second = models.load(tiny_models.write(tmp_path / "second", "mistral"))
    first.save(out := tmp_path / "out")
    first.save(out)
    before = files(out)
    with pytest.raises(FileExistsError, match="holds a checkpoint; give another folder, or overwrite=True"):
        second.save(out)
    with pytest.raises(FileExistsError, match=r"tokenizer\.json in .* is of the checkpoint there"):
        second.save(out, overwrite=True)
    assert files(out) == before
    for name in "tokenizer.json", "tokenizer_config.json":
        (out / name).unlink()
    second.save(out, overwrite=True)
    assert files(out) == files(tmp_path / "second")

    tiny_models.edit(tmp_path / "second/config.json", rope_theta=5.0)
    with pytest.raises(ValueError, match="has changed since the model was loaded"):
        second.save(out)
