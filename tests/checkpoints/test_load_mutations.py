"""A damaged checkpoint gives its own weights or an error that says where, and takes little memory to find out."""

import contextlib
import json
import os
import tracemalloc

import gguf
import jax
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.cli.main import main
from support import checkpoint_files, reordered
from support.generators import mutations
from support.oracles import oracle

MUTATIONS = int(os.environ.get("JBS_TEST_MUTATIONS", "25"))  # for each seed
SEEDS = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2, 3))])
FOREIGN = ["compressed_tensors_nvfp4", "fp8_block", "gpt_oss", "modelopt_nvfp4", "quark_mxfp6_e3m2"]
MANIFEST = "jax_blockscale.quantized"


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def small(fixture, tmp_path):
    """Returns a copy of the fixture that keeps one quantized layer and a plain tensor."""
    folder = checkpoint_files.copy(fixture, tmp_path)
    tensors = checkpoint_files.read(folder)
    kept = "model.norm.", "model.layers.0.mlp.up_proj.", "model.layers.0.mlp.experts.down_proj"
    return checkpoint_files.write(folder, {name: x for name, x in tensors.items() if name.startswith(kept)})


def stored_bytes(tensor):
    # The tensor scale is left out: it may be a value in the header, where damage is as undetectable as in an element.
    leaves = tensor.to_packed()[:2] if isinstance(tensor, jbs.QuantizedArray) else [tensor]
    return [np.asarray(leaf).tobytes() for leaf in leaves]


def assert_survives(path, mutate, seed, capsys, check_values=None):
    """Loads mutations of `path`. Each is refused, or the tensors that keep their name and shape keep their bytes."""
    folder, original, rng = path.parent, path.read_bytes(), np.random.default_rng(seed)
    expected, refusals = jbs.load(folder), 0
    for number in range(MUTATIONS):
        path.write_bytes(mutate(rng, original))
        try:
            with little_memory():
                loaded = jbs.load(folder)
        except (ValueError, FileNotFoundError) as error:
            assert type(error) in (ValueError, FileNotFoundError)  # noqa: PT017
            assert any(word in str(error) for word in (folder.name, "config", "proj", "weight", "scale", "blocks"))  # noqa: PT017
            loaded, refusals = {}, refusals + 1
        for name, tensor in loaded.items():
            if isinstance(tensor, jbs.QuantizedArray):
                assert reordered.values(tensor).shape == tensor.shape
            if name in expected and (type(tensor), tensor.shape) == (type(expected[name]), expected[name].shape):
                assert stored_bytes(tensor) == stored_bytes(expected[name]), (number, name)
            if check_values:
                check_values(tensor, expected[name])
        status = main(["inspect", str(folder)])
        assert capsys.readouterr().err.count("\n") == status <= (not loaded)
    assert refusals


def assert_same_values(tensor, expected):
    np.testing.assert_array_equal(reordered.values(tensor), reordered.values(expected), strict=True)


def text_mutator(*within):
    def mutate(rng, contents):
        if rng.random() < 0.2:
            return mutations.mutate_bytes(rng, contents)
        return mutations.mutate_json(rng, contents, within).encode()

    return mutate


def header_mutator(edit):
    def mutate(rng, contents):
        end = 8 + int.from_bytes(contents[:8], "little")
        if rng.random() < 0.3:
            return mutations.mutate_bytes(rng, contents, end)
        header = edit(rng, contents[8:end]).encode()
        return len(header).to_bytes(8, "little") + header + contents[end:]

    return mutate


@SEEDS
@pytest.mark.parametrize("fixture", FOREIGN)
def test_a_safetensors_header(tmp_path, capsys, fixture, seed):
    assert_survives(small(fixture, tmp_path) / "model.safetensors", header_mutator(mutations.mutate_json), seed, capsys)


@SEEDS
@pytest.mark.parametrize("fixture", FOREIGN)
def test_a_config(tmp_path, capsys, fixture, seed):
    assert_survives(
        small(fixture, tmp_path) / "config.json", text_mutator("quantization_config"), seed, capsys, assert_same_values
    )


@SEEDS
@pytest.mark.parametrize("fixture", ["autoawq", "autogptq_asymmetric", "compressed_tensors_asymmetric"])
def test_the_header_and_the_config_of_integers(tmp_path, capsys, fixture, seed):
    folder = checkpoint_files.copy(f"integers/{fixture}", tmp_path)
    (config,) = folder.glob("*.json")
    original = config.read_bytes()
    assert_survives(config, text_mutator(), seed, capsys, assert_same_values)
    config.write_bytes(original)
    assert_survives(folder / "model.safetensors", header_mutator(mutations.mutate_json), seed, capsys)


@SEEDS
def test_modelopts_own_config(tmp_path, capsys, seed):
    (small("modelopt_nvfp4", tmp_path) / "config.json").unlink()
    assert_survives(
        tmp_path / "modelopt_nvfp4" / "hf_quant_config.json", text_mutator(), seed, capsys, assert_same_values
    )


@SEEDS
def test_an_index(tmp_path, capsys, seed):
    folder = small("compressed_tensors_nvfp4", tmp_path)
    checkpoint_files.write_shards(folder, checkpoint_files.read(folder))
    (folder / "model.safetensors").unlink()
    assert_survives(folder / "model.safetensors.index.json", text_mutator(), seed, capsys, assert_same_values)


@SEEDS
def test_our_manifest(rng, tmp_path, capsys, seed):
    shapes = {"nvfp4": (3, 32), "mxfp4": (2, 3, 32), "fp8_row": (2, 5), "fp8_128x128": (3, 7), "mxfp6_e2m3": (9,)}
    tensors = {f"{format}.weight": oracle.random_quantized(rng, format, shape) for format, shape in shapes.items()}
    tensors["single.weight"] = jbs.from_packed(*tensors["nvfp4.weight"].to_packed()[:2], "nvfp4", tensor_scale=0.3)
    tensors["reordered.weight"] = reordered.random(rng, 3, 40)
    tensors["heads"] = jbs.quantize(np.ones((32, 2, 3), np.float32), "mxfp4", axis=0)
    jbs.save(tmp_path, jax.device_get(tensors) | {"plain": np.ones(3, np.float32)})

    def edit(rng, text):
        if rng.random() < 0.2:
            return mutations.mutate_json(rng, text, ["__metadata__"])
        metadata = (header := json.loads(text))["__metadata__"]
        metadata[MANIFEST] = mutations.mutate_json(rng, metadata[MANIFEST])
        return json.dumps(header)

    assert_survives(tmp_path / "model.safetensors", header_mutator(edit), seed, capsys)


@SEEDS
@pytest.mark.parametrize("part", ["metadata", "tensors"])
def test_a_gguf_header(rng, tmp_path, capsys, part, seed):
    tensors = {
        "a.weight": (rng.integers(128, size=(4, 34), dtype=np.uint8), "MXFP4"),
        "b.weight": (rng.integers(127, size=(2, 2, 36), dtype=np.uint8), "NVFP4"),
        "b.scale": np.float32([2, 3]),
        "c.weight": (rng.integers(128, size=(3, 8), dtype=np.uint8), "BF16"),
        "d.weight": rng.standard_normal(50_000, np.float32),
    }
    metadata = {"general.alignment": 32, "tokens": ["a", "bc"], "kinds": [1, 2], "nested": [[1], [2]]}
    path = checkpoint_files.write_gguf(tmp_path / "model.gguf", tensors, metadata if part == "metadata" else {})
    listed = gguf.GGUFReader(path).tensors
    end = listed[0].field.offset if part == "metadata" else listed[-1].field.offset + 40
    assert_survives(path, lambda rng, contents: mutations.mutate_bytes(rng, contents, end), seed, capsys)


def test_a_gguf_array_that_claims_the_rest_of_the_file(tmp_path):
    path = checkpoint_files.write_gguf(tmp_path / "model.gguf", {"w": np.ones(10**5, np.float32)}, {"kinds": [1, 2]})
    gguf.GGUFReader(path, "r+").fields["kinds"].parts[4][0] = 10**5
    with little_memory(), pytest.raises(ValueError, match=r"model\.gguf: its header"):
        jbs.load(path)
