"""`load` and the command take hub ids. The tests use the real client, and all but one use a hub on this machine."""

import re

import huggingface_hub.constants
import huggingface_hub.hf_api
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.cli.main import main
from support import checkpoint_files, local_hub
from support.checkpoint_files import BF16, FIXTURES
from support.local_hub import ID

NVFP4 = FIXTURES / "compressed_tensors_nvfp4"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub.running() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub
        huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture
def sharded(tmp_path):
    return checkpoint_files.sharded_copy(NVFP4, tmp_path / "sharded")


def test_the_hub_gives_only_what_is_needed(sharded, hub):
    needed = {path.name for path in sharded.iterdir()}
    checkpoint_files.write_shards(sharded / "original", {"a": np.ones(1), "b": np.ones(1)})
    checkpoint_files.write(sharded, {"a": np.ones(1)}, file="consolidated.safetensors")
    hub.serve(sharded)
    checkpoint_files.assert_same(jbs.load(ID), jbs.load(NVFP4))
    assert hub.downloaded == needed


@pytest.mark.parametrize(
    ("fixture", "needed"),
    [("gpt_oss", {"config.json", "model.safetensors"}), ("gguf_mxfp4", {".gitattributes", "model.gguf"})],
)
def test_a_repository_without_an_index(hub, caplog, fixture, needed):
    hub.serve(FIXTURES / fixture)
    checkpoint_files.assert_same(jbs.load(ID), jbs.load(FIXTURES / fixture))
    assert (hub.downloaded, caplog.text) == (needed, "")


def test_a_checkpoint_fetches_its_weights_when_it_needs_them(hub):
    hub.serve(NVFP4)
    checkpoint = jbs.Checkpoint(ID)
    assert (checkpoint.folder / "generation_config.json").exists()
    assert "model.safetensors" not in hub.downloaded
    checkpoint_files.assert_same(dict(checkpoint), jbs.load(NVFP4))


def test_inspecting_a_repository_downloads_no_weights(sharded, hub, capsys):
    hub.serve(sharded)
    assert main(["inspect", ID]) == 0
    from_hub = capsys.readouterr()
    assert main(["inspect", str(NVFP4)]) == 0
    assert from_hub == capsys.readouterr()
    assert hub.downloaded == {"config.json", "model.safetensors.index.json"}


@pytest.mark.parametrize(("fixture", "size"), [("autogptq_desc_act", "32 x 128"), ("compressed_tensors", "12 x 256")])
def test_integers_are_inspected_from_their_headers(hub, capsys, tmp_path, fixture, size):
    folder = checkpoint_files.copy(f"integers/{fixture}", tmp_path)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text("{}")
    hub.serve(folder)
    assert main(["inspect", ID]) == 0
    assert re.search(rf"up\.weight +int4_g\d+ +{size}", capsys.readouterr().out)
    assert "model.safetensors" not in hub.downloaded
    checkpoint_files.assert_same(jbs.load(ID), jbs.load(folder))


def test_a_revision_and_a_subfolder(tmp_path, hub, capsys):
    (tmp_path / "new").mkdir()
    part, weights = tmp_path / "new" / "part [1]", {"up.weight": np.ones((2, 32), BF16)}
    checkpoint_files.write(part, weights, file="diffusion_pytorch_model.safetensors", model_type="toy")
    checkpoint_files.write(part, {"up.weight": np.ones(1)}, file="diffusion_pytorch_model.fp16.safetensors")
    (part / "tokenizer.json").write_text("{}")
    hub.serve(NVFP4)
    hub.serve(tmp_path / "new", "next")
    options = ["--revision", "next", "--subfolder", "part [1]/"]
    assert main(["inspect", ID, *options]) == 0
    assert "2 x 32" in capsys.readouterr().out
    checkpoint_files.assert_same(jbs.load(ID, revision="next", subfolder="part [1]"), weights)
    assert hub.downloaded == {"part [1]/config.json", "part [1]/diffusion_pytorch_model.safetensors"}
    assert main(["quantize", ID, str(tmp_path / "out"), "-f", "mxfp4", *options]) == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert not any("fp16" in name for name in hub.downloaded)

    checkpoint_files.assert_same(jbs.load(ID), jbs.load(NVFP4))
    checkpoint_files.assert_same(jbs.load(tmp_path / "new", subfolder="part [1]"), weights)
    for source, options, error, message in [
        (ID, {"revision": "last"}, FileNotFoundError, "Revision Not Found"),
        (ID, {"subfolder": "other"}, FileNotFoundError, "some/model/other holds no"),
        (ID, {"subfolder": "../other"}, ValueError, "outside the model"),
        (part, {"revision": "next"}, ValueError, "revision is for hub ids"),
        (part, {"subfolder": "other"}, FileNotFoundError, "no file or folder .*other"),
    ]:
        with pytest.raises(error, match=message):
            jbs.load(source, **options)


@pytest.mark.parametrize("outage", ["/tree/", ".", "offline"])
@pytest.mark.parametrize("fixture", ["sharded", "modelopt_nvfp4", "gguf_mxfp4"])
def test_the_cache_serves_when_the_hub_does_not(hub, sharded, monkeypatch, fixture, outage):
    hub.serve(sharded if fixture == "sharded" else FIXTURES / fixture)
    expected = jbs.load(ID)
    hub.broken = outage
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    checkpoint_files.assert_same(jbs.load(ID), expected)
    assert main(["inspect", ID]) == 0


def test_a_model_that_is_only_partly_in_the_cache(hub, sharded):
    hub.serve(sharded)
    assert main(["inspect", ID]) == 0
    hub.broken = "."
    with pytest.raises(OSError, match="cannot download model-00001-of-00003"):
        jbs.load(ID)


@pytest.mark.parametrize("source", ["checkpoints/lama", "lama", "./a/b", "a/b/c", "a/model.gguf", ""])
def test_a_mistyped_path_is_called_one(hub, source):
    with pytest.raises(FileNotFoundError, match=f"^there is no file or folder '{source}'"):
        jbs.load(source)


@pytest.mark.model
@pytest.mark.slow
def test_the_real_hub():
    tensors = jbs.load("sentence-transformers/all-MiniLM-L6-v2")
    assert (len(tensors), tensors["embeddings.word_embeddings.weight"].shape) == (104, (30522, 384))
