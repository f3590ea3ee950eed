"""A `Checkpoint` gives what `load` does, a tensor at a time, and writes copies with some tensors replaced."""

import shutil

import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.checkpoints.files.stored import Stored
from support import checkpoint_files
from support.checkpoint_files import FIXTURES

SOURCE, DOWN = FIXTURES / "modelopt_nvfp4", "model.layers.0.mlp.down_proj"


def test_it_reads_only_what_is_asked_for(monkeypatch):
    expected, checkpoint = jbs.load(SOURCE), jbs.Checkpoint(SOURCE / "model.safetensors")
    checkpoint_files.assert_same(dict(checkpoint), expected)
    monkeypatch.setattr(Stored, "read", lambda self: pytest.fail("read"))
    assert (list(checkpoint), len(checkpoint), checkpoint.folder) == (list(expected), len(expected), SOURCE)
    assert f"{DOWN}.weight" in checkpoint
    assert checkpoint.get("absent") is None
    assert checkpoint != jbs.Checkpoint(SOURCE)


def test_a_copy_has_the_other_files_and_no_stale_scale(tmp_path):
    tensors = jbs.load(SOURCE)
    changes = {f"{DOWN}.weight": jbs.dequantize(tensors[f"{DOWN}.weight"])}
    jbs.Checkpoint(SOURCE).save(tmp_path, changes)
    del tensors[f"{DOWN}.input_scale"]
    checkpoint_files.assert_same(jbs.load(tmp_path), tensors | changes)
    assert (tmp_path / "generation_config.json").read_bytes() == (SOURCE / "generation_config.json").read_bytes()


def test_what_a_copy_refuses(tmp_path):
    checkpoint = jbs.Checkpoint(source := shutil.copytree(SOURCE, tmp_path / "source"))
    (tmp_path / "link").symlink_to(source)
    for folder, tensors, message in [
        (tmp_path / "link", {}, "holds the source"),
        (tmp_path / "out", {"absent": np.ones(1)}, "has no absent to replace"),
        (tmp_path / "out", {f"{DOWN}.weight": [1]}, "must be an array"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            checkpoint.save(folder, tensors)
    assert not (tmp_path / "out").exists()


def test_a_copy_takes_more_files_by_their_plain_names(tmp_path):
    jbs.Checkpoint(SOURCE).save(tmp_path / "out", {}, files={"notes.txt": b"new", "generation_config.json": b"{}"})
    assert [(tmp_path / "out" / name).read_bytes() for name in ("notes.txt", "generation_config.json")] == [
        b"new",
        b"{}",
    ]
    for name in "../notes.txt", "config.json", "model.safetensors", "more.safetensors", "":
        with pytest.raises(ValueError, match="files cannot have"):
            jbs.Checkpoint(SOURCE).save(tmp_path / "other", {}, files={name: b""})
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
