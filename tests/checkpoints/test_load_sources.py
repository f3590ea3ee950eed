"""`load` finds a checkpoint's files in a folder, and puts its tensors on the devices that are asked for."""

import json
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jax_blockscale as jbs
from jax_blockscale.checkpoints.files import stored
from support import checkpoint_files, meshes
from support.checkpoint_files import FIXTURES
from support.oracles import oracle

NVFP4 = FIXTURES / "compressed_tensors_nvfp4"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def sharded(tmp_path):
    return checkpoint_files.sharded_copy(NVFP4, tmp_path / "sharded")


def test_shards_with_and_without_an_index(sharded):
    (sharded / "._model-00001-of-00003.safetensors").write_text("what macOS leaves")
    checkpoint_files.assert_same(jbs.load(str(sharded)), jbs.load(NVFP4))
    (sharded / "model.safetensors.index.json").unlink()
    checkpoint_files.assert_same(jbs.load(sharded), jbs.load(NVFP4))


def test_a_missing_shard(sharded):
    (sharded / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"the index puts model\..* in .*00001-of-00003.*does not exist"):
        jbs.load(sharded)
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match="only 2 of the 3 files"):
        jbs.load(sharded)


def test_one_file_counts_before_a_stale_index(sharded):
    checkpoint_files.write(sharded, {"w": np.ones(1, np.float32)})
    assert list(jbs.load(sharded)) == ["w"]
    checkpoint_files.assert_same(jbs.load(sharded / "model.safetensors.index.json"), jbs.load(NVFP4))
    (sharded / "model-00001-of-00003.safetensors").unlink()
    assert list(jbs.load(sharded)) == ["w"]


@pytest.mark.parametrize("is_ours", [False, True])
def test_an_index_decides_between_two_copies(tmp_path, is_ours):
    for value in 1, 2:
        tensors = {"up.weight": np.full((1, 32), value, checkpoint_files.E4M3), "up.weight_scale": np.float32([value])}
        folder = checkpoint_files.write(tmp_path / "one", tensors | {f"only{value}": np.float32(value)})
        if is_ours:
            jbs.save(folder, jbs.load(folder))
        (folder / "model.safetensors").rename(tmp_path / f"{value}.safetensors")
    for value in 1, 2:
        index = dict.fromkeys(tensors, f"{value}.safetensors") | {f"only{each}": f"{each}.safetensors" for each in "12"}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        np.testing.assert_array_equal(oracle.values(jbs.load(tmp_path)["up.weight"]), np.full((1, 32), value**2))


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["diffusion_pytorch_model", "diffusion_pytorch_model.fp16", "diffusion_pytorch_model.other"], 1),
        (["unet", "unet.fp16", "unet.non_ema"], 1),
        (["model.fp16"], 1),
        (["model-00001-of-00002", "model-00002-of-00002", "model.fp16-00001-of-00003", "model-00001-of-00001.bf16"], 2),
        (["layers.0", "layers.1"], 2),
    ],
)
def test_variants_side_by_side(tmp_path, names, count):
    """The first `count` files are the checkpoint."""
    for name in names:
        checkpoint_files.write(tmp_path, {name: np.ones(1)}, file=f"{name}.safetensors")
    assert list(jbs.load(tmp_path)) == names[:count]


def test_variants_alone_are_ambiguous(tmp_path):
    for variant in "fp16", "bf16":
        checkpoint_files.write(tmp_path, {variant: np.ones(1)}, file=f"model.{variant}.safetensors")
    checkpoint_files.assert_refused(tmp_path, "several variants, model.bf16.safetensors, model.fp16.safetensors")


def test_shardings_describe_the_logical_shape(mesh):
    expected, sharding = jbs.load(NVFP4), NamedSharding(mesh, P("data", "model"))
    placed = jbs.device_put(expected[UP], sharding)
    for shardings in {UP: sharding}, lambda name, shape: sharding if (name, shape) == (UP, (96, 64)) else None:
        tensors = jbs.load(NVFP4, shardings=shardings)
        checkpoint_files.assert_same(tensors, expected)
        assert [leaf.sharding for leaf in tensors[UP].to_packed()] == [leaf.sharding for leaf in placed.to_packed()]
        assert tensors[UP].to_packed().data.addressable_shards[0].data.shape == (48, 8)
        assert tensors["lm_head.weight"].devices() == {jax.devices()[0]}


def test_one_sharding_for_all():
    one_device = jax.device_put(0, jax.devices("cpu")[3]).sharding
    for sharding in one_device, NamedSharding(meshes.make("auto"), P("model")):
        tensors = jbs.load(FIXTURES / "gpt_oss", shardings=sharding)
        checkpoint_files.assert_same(tensors, jbs.load(FIXTURES / "gpt_oss"))
        assert all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf in jax.tree.leaves(tensors))


def test_wrong_shardings_are_refused_before_anything_is_read(monkeypatch):
    monkeypatch.setattr(stored.Stored, "read", lambda self: pytest.fail("read"))
    mesh, down = meshes.make("auto"), "model.layers.0.mlp.down_proj.weight"
    for shardings, error, message in [
        ({f"{UP}_packed": None}, ValueError, f"does not have: {UP}_packed"),
        ({down: NamedSharding(mesh, P(None, "model"))}, ValueError, f"{down}: .* shards of whole blocks"),
        (NamedSharding(mesh, P("data")), ValueError, "input_global_scale: .*partitioned 2 times"),
        ({"model.norm.weight": NamedSharding(mesh, P(None, "data"))}, ValueError, "norm.weight: .* more entries"),
        (lambda name, shape: P(), TypeError, "lm_head.weight: its sharding must be"),
        ("model", TypeError, "shardings must be"),
    ]:
        with pytest.raises(error, match=message):
            jbs.load(NVFP4, shardings=shardings)


def test_host_memory_stays_near_one_tensor(tmp_path):
    checkpoint_files.write(tmp_path, {f"w{i}": np.zeros((1024, 1024), np.uint8) for i in range(8)})
    sharding = NamedSharding(meshes.make("auto"), P(None, "model"))  # by columns, which no CPU device can alias
    tracemalloc.start()
    try:
        jbs.load(tmp_path, shardings=sharding)
        assert 2**20 < tracemalloc.get_traced_memory()[1] < 3 * 2**20
    finally:
        tracemalloc.stop()


def test_progress_shows_when_asked_or_on_a_terminal(capsys, monkeypatch):
    jbs.load(NVFP4)
    assert capsys.readouterr() == ("", "")
    jbs.load(NVFP4, progress=True)
    assert "Loading" in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jbs.load(NVFP4)
    assert "Loading" in capsys.readouterr().err


@pytest.mark.parametrize(("package", "source"), [("gguf", FIXTURES / "gguf_mxfp4"), ("huggingface_hub", "some/model")])
def test_a_missing_extra_is_named(monkeypatch, package, source):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}: pip install 'jax-blockscale\[checkpoints\]'"):
        jbs.load(source)
