"""Where `load` reads from, and where it puts what it reads."""

import fnmatch
import shutil
import sys
import tracemalloc

import checkpoint_files as files
import huggingface_hub
import jax
import meshes
import numpy as np
import pytest
from checkpoint_files import FIXTURES
from jax import P
from jax.sharding import NamedSharding

import jax_blockscale as jbs
from jax_blockscale.checkpoints import stored
from jax_blockscale.cli.main import main

NVFP4 = FIXTURES / "compressed_tensors_nvfp4"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def sharded(tmp_path):
    folder = files.write_shards(tmp_path / "sharded", files.read(NVFP4), count=3)
    shutil.copy(NVFP4 / "config.json", folder)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a folder as "some/model", into a cache of links as the hub's is. Gives the names that were fetched."""
    snapshot, served = tmp_path / "snapshots" / "commit", {}

    def download(repo_id, *, allow_patterns, ignore_patterns="", revision=None, tqdm_class=None):
        if repo_id != "some/model":
            raise OSError("404")
        patterns = [allow_patterns] if isinstance(allow_patterns, str) else allow_patterns
        for name, path in served.items():
            is_wanted = any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
            if is_wanted and not fnmatch.fnmatch(name, ignore_patterns) and not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                (snapshot / name).symlink_to(path)
        return str(snapshot)

    def serve(folder):
        served.update({str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()})
        return lambda: {str(path.relative_to(snapshot)) for path in snapshot.rglob("*")}

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo_id, revision: list(served))
    monkeypatch.setattr(
        huggingface_hub.HfFileSystem,
        "open",
        lambda self, path, **_: served[path.removeprefix("some/model/")].open("rb"),
    )
    return serve


def test_shards_with_and_without_an_index(sharded):
    (sharded / "._model-00001-of-00003.safetensors").write_text("what macOS leaves")
    files.assert_same(jbs.load(str(sharded)), jbs.load(NVFP4))
    (sharded / "model.safetensors.index.json").unlink()
    files.assert_same(jbs.load(sharded), jbs.load(NVFP4))


def test_a_missing_shard(sharded):
    (sharded / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"the index puts model\..* in .*00001-of-00003.*does not exist"):
        jbs.load(sharded)
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match="only 2 of the 3 files"):
        jbs.load(sharded)


def test_the_hub_gives_only_what_is_needed(sharded, hub):
    needed = {path.name for path in sharded.iterdir()}
    files.write_shards(sharded / "original", {"a": np.ones(1), "b": np.ones(1)})
    files.write(sharded, {"a": np.ones(1)}, file="consolidated.safetensors")
    fetched = hub(sharded)
    files.assert_same(jbs.load("some/model"), jbs.load(NVFP4))
    assert fetched() == needed


@pytest.mark.parametrize(
    ("fixture", "needed"), [("gpt_oss", {"config.json", "model.safetensors"}), ("gguf_mxfp4", {"model.gguf"})]
)
def test_a_repository_without_an_index(hub, fixture, needed):
    fetched = hub(FIXTURES / fixture)
    files.assert_same(jbs.load("some/model"), jbs.load(FIXTURES / fixture))
    assert fetched() == needed


def test_inspecting_a_repository_downloads_no_weights(sharded, hub, capsys):
    fetched = hub(sharded)
    assert main(["inspect", "some/model"]) == 0
    of_hub = capsys.readouterr()
    assert main(["inspect", str(NVFP4)]) == 0
    assert of_hub == capsys.readouterr()
    assert fetched() == {"config.json", "model.safetensors.index.json"}


@pytest.mark.parametrize("source", ["checkpoints/lama", "lama", "./a/b", "a/b/c", "a/model.gguf", ""])
def test_a_mistyped_path_is_called_one(hub, source):
    with pytest.raises(FileNotFoundError, match=f"^there is no file or folder '{source}'"):
        jbs.load(source)


@pytest.mark.model
def test_the_real_hub():
    tensors = jbs.load("sentence-transformers/all-MiniLM-L6-v2")
    assert (len(tensors), tensors["embeddings.word_embeddings.weight"].shape) == (104, (30522, 384))


def test_shardings_describe_the_logical_shape(mesh):
    expected, sharding = jbs.load(NVFP4), NamedSharding(mesh, P("data", "model"))
    placed = jbs.device_put(expected[UP], sharding)
    for shardings in {UP: sharding}, lambda name, shape: sharding if (name, shape) == (UP, (96, 64)) else None:
        tensors = jbs.load(NVFP4, shardings=shardings)
        files.assert_same(tensors, expected)
        assert [leaf.sharding for leaf in tensors[UP].to_packed()] == [leaf.sharding for leaf in placed.to_packed()]
        assert tensors[UP].to_packed().data.addressable_shards[0].data.shape == (48, 8)
        assert tensors["lm_head.weight"].devices() == {jax.devices()[0]}


def test_one_sharding_for_all():
    one_device = jax.device_put(0, jax.devices("cpu")[3]).sharding
    for sharding in one_device, NamedSharding(meshes.make("auto"), P("model")):
        tensors = jbs.load(FIXTURES / "gpt_oss", shardings=sharding)
        files.assert_same(tensors, jbs.load(FIXTURES / "gpt_oss"))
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
    files.write(tmp_path, {f"w{i}": np.zeros((1024, 1024), np.uint8) for i in range(8)})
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
