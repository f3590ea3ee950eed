"""A folder holds one whole checkpoint through every save, and keeps what is not that checkpoint's."""

import concurrent.futures
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors

import jax_blockscale as jbs
from jax_blockscale.checkpoints import contents
from support import checkpoint_files
from support.checkpoint_files import BF16, FIXTURES

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
INDEX = "model.safetensors.index.json"
SIZES = pytest.mark.parametrize("size", [None, 256], ids=["whole", "sharded"])


def version(number):
    """Returns a checkpoint of three 256-byte tensors that are filled with `number`."""
    return {name: np.full(64, number, np.float32) for name in "abc"}


def version_in(tensors):
    (number,) = {float(value) for name in "abc" for value in np.unique(tensors[name])}
    return number


def test_shards_and_their_index(tmp_path):
    tensors = jbs.load(FIXTURES / "modelopt_nvfp4")
    jbs.save(tmp_path, tensors, max_shard_size="6 KiB")
    checkpoint_files.assert_same(jbs.load(tmp_path), tensors)
    index, held, sizes = json.loads((tmp_path / INDEX).read_text()), {}, []
    for path in tmp_path.glob("*.safetensors"):
        stored = dict(safetensors.deserialize(path.read_bytes()))
        held |= dict.fromkeys(stored, path.name)
        sizes.append(sum(len(tensor["data"]) for tensor in stored.values()))
    assert index == {"metadata": {"total_size": sum(sizes)}, "weight_map": held}
    assert 4096 < max(sizes) <= 6144


def test_a_size_that_is_not_one(tmp_path):
    for size, error in (
        (0, ValueError),
        (-1, ValueError),
        ("5 parsecs", ValueError),
        (1.5, TypeError),
        (True, TypeError),
    ):
        with pytest.raises(error, match="max_shard_size"):
            jbs.save(tmp_path / "out", version(1), max_shard_size=size)
    assert not os.listdir(tmp_path)


@SIZES
@pytest.mark.parametrize("old_size", [None, 256, 512])
def test_a_crash_at_any_step_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch, old_size, size):
    """A save syncs each draft, and the folder after each change, so a crash at each fsync reaches every step."""
    seen, allowed = [], iter(())

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    for syncs in itertools.count():
        # This save also clears up after the last crash.
        allowed = itertools.count()
        jbs.save(tmp_path, version(1), max_shard_size=old_size)
        assert len(os.listdir(tmp_path)) == {None: 1, 256: 4, 512: 3}[old_size]
        allowed = iter(range(syncs))
        try:
            jbs.save(tmp_path, version(2), max_shard_size=size)
            break
        except KeyboardInterrupt:
            seen.append(version_in(jbs.load(tmp_path)))
    assert (seen[0], seen[-1], seen) == (1, 2, sorted(seen))
    assert sorted(os.listdir(tmp_path)) == ([*SHARDS, INDEX] if size else ["model.safetensors"])


def test_new_weights_are_read_rightly_beside_the_old_config(tmp_path):
    folder = checkpoint_files.copy("fp8_block", tmp_path)
    new = {"up.weight": jbs.quantize(np.ones((2, 32), BF16), "mxfp6")}
    jbs.save(folder, new)
    (folder / "config.json").write_bytes((FIXTURES / "fp8_block/config.json").read_bytes())
    checkpoint_files.assert_same(jbs.load(folder), new)


def test_shards_are_replaced_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def link(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", link)
    for number in range(3):
        jbs.save(tmp_path, version(number), max_shard_size=256)
        assert (version_in(jbs.load(tmp_path)), len(os.listdir(tmp_path))) == (number, 4)


def test_the_drafts_of_a_killed_save_go_with_the_next(tmp_path):
    script = (
        "import os, sys, numpy, jax_blockscale; os.fsync = lambda _: os._exit(9);"
        "jax_blockscale.save(sys.argv[1], {'w': numpy.ones(10**5)})"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert max(path.stat().st_size for path in tmp_path.iterdir()) > 10**5
    (tmp_path / ".notes.tmp").write_text("someone else's")
    jbs.save(tmp_path, version(1))
    assert sorted(os.listdir(tmp_path)) == [".notes.tmp", "model.safetensors"]


@SIZES
@pytest.mark.parametrize("moment", ["among the headers", "after the headers"])
def test_a_save_during_a_load(tmp_path, monkeypatch, size, moment):
    def save_after(function):
        def wrapped(*arguments):
            monkeypatch.undo()
            result = function(*arguments)
            jbs.save(tmp_path, version(2), max_shard_size=size)
            return result

        return wrapped

    jbs.save(tmp_path, version(1), max_shard_size=size)
    if moment == "among the headers":
        monkeypatch.setattr(contents, "read_header", save_after(contents.read_header))
    with pytest.raises(OSError, match="changed while its checkpoint was being read"):
        jbs.load(tmp_path, shardings=save_after(lambda name, shape: None))


def test_an_index_that_a_save_removes_during_a_load_is_not_called_malformed(tmp_path, monkeypatch):
    jbs.save(tmp_path, version(1), max_shard_size=256)
    read_index = contents.read_index

    def after_a_save(path):
        jbs.save(tmp_path, version(2))
        return read_index(path)

    monkeypatch.setattr(contents, "read_index", after_a_save)
    with pytest.raises(FileNotFoundError, match=INDEX):
        jbs.load(tmp_path)


def test_saves_and_loads_at_once(tmp_path):
    formats = ["mxfp4", "mxfp8"]
    weights = [jbs.quantize(np.ones((2, 32), BF16), format) for format in formats]

    def save(number):
        jbs.save(
            tmp_path, version(number) | {"up.weight": weights[number % 2]}, max_shard_size=[None, 256, 600][number % 3]
        )

    save(0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(save, number) for number in range(1, 25)]
        while not all(each.done() for each in saves):
            try:
                tensors = jbs.load(tmp_path)
            except OSError:
                continue
            assert tensors["up.weight"].format == weights[int(version_in(tensors)) % 2].format
    assert [each.exception() for each in saves] == [None] * 24
    last = int(version_in(jbs.load(tmp_path)))
    assert checkpoint_files.config(tmp_path)["quantization_config"]["format"].startswith(formats[last % 2])
    assert len(os.listdir(tmp_path)) == [2, 6, 4][last % 3]


@SIZES
def test_files_keep_their_modes_and_their_metadata(tmp_path, size):
    checkpoint_files.write(
        tmp_path, version(1), {"quant_method": "fp8"}, metadata={"licence": "ours"}, model_type="toy"
    )
    (tmp_path / "model.safetensors").chmod(0o600)
    (tmp_path / "config.json").chmod(0o666)
    jbs.save(tmp_path, version(2), max_shard_size=size)
    assert checkpoint_files.config(tmp_path) == {"model_type": "toy"}
    assert (tmp_path / "config.json").stat().st_mode & 0o777 == 0o666
    for name in SHARDS if size else ["model.safetensors"]:
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
        with safetensors.safe_open(tmp_path / name, "np") as file:
            assert file.metadata()["licence"] == "ours"


def test_another_tools_shards_are_replaced_only_by_the_same_tensors(tmp_path):
    before = checkpoint_files.snapshot(checkpoint_files.write_shards(tmp_path, version(1)))
    with pytest.raises(FileExistsError, match="of a sharded checkpoint"):
        jbs.save(tmp_path, {"a": np.ones(1)})
    assert checkpoint_files.snapshot(tmp_path) == before
    jbs.save(tmp_path, version(2))
    assert (os.listdir(tmp_path), version_in(jbs.load(tmp_path))) == (["model.safetensors"], 2)


@pytest.mark.parametrize("removed", [None, "config.json", "hf_quant_config.json"])
def test_another_checkpoints_configs_stay(tmp_path, removed):
    folder = checkpoint_files.copy("modelopt_nvfp4", tmp_path)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    if removed:
        (folder / removed).unlink()
    before = checkpoint_files.snapshot(folder)
    for number in range(2):
        jbs.save(folder, version(number))
    with pytest.raises(FileExistsError, match=r"describes consolidated\.safetensors"):
        jbs.save(folder, {"up.weight": jbs.quantize(np.ones((2, 32), BF16), "mxfp4")})
    assert checkpoint_files.snapshot(folder).items() > before.items()
