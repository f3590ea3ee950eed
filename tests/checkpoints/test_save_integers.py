"""`save` writes the integer formats as compressed-tensors does, and `load` gives them back."""

import json

import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.checkpoints.files import safetensors_file
from support import checkpoint_files, reordered
from support.checkpoint_files import BF16, FIXTURES
from support.oracles import oracle


def round_trip(folder, tensors):
    """Saves and loads the tensors, and returns the `quantization_config`."""
    jbs.save(folder, tensors)
    checkpoint_files.assert_same(loaded := jbs.load(folder), tensors)
    for name, q in tensors.items():
        np.testing.assert_array_equal(reordered.values(loaded[name]), reordered.values(q))
    return checkpoint_files.config(folder)["quantization_config"]


def test_the_config_alone_describes_every_format(tmp_path, rng):
    tensors = {
        f"{format}.weight": oracle.random_quantized(rng, format, (5, 256), scale_dtype=(BF16, np.float16)[number % 2])
        for number, format in enumerate(oracle.INTEGER_FORMATS)
    }
    assert round_trip(tmp_path, tensors)["format"] == "pack-quantized"
    # Releases without these formats refuse them by name, so they need no new version.
    assert safetensors_file.read_header(tmp_path / "model.safetensors").metadata["jax_blockscale.version"] == "1"
    checkpoint_files.edit_header(tmp_path / "model.safetensors", lambda header: header.pop("__metadata__"))
    checkpoint_files.assert_same(jbs.load(tmp_path), tensors)


@pytest.mark.parametrize("format", ["int4_g128", "uint4_g32", "int8_g32"])
def test_arrays_that_other_tools_have_no_place_for(tmp_path, rng, format):
    stack = oracle.random_quantized(rng, format, (2, 6, 131), scale_dtype=np.float16)
    tensors = {"stack": stack, "swapped": stack.mT, "vector": stack[0, 0]}
    tensors["view"] = jbs.quantize(rng.normal(size=(40, 2, 3)).astype(np.float16), format, axis=0)
    tensors |= {"no_rows": stack[:, :0], "short.weight": stack[0]}
    assert round_trip(tmp_path, tensors) == {"quant_method": "jax_blockscale"}


def test_prepared_arrays_are_saved_packed(tmp_path, rng):
    q = oracle.random_quantized(rng, "uint4_g64", (8, 128), scale_dtype=np.float16)
    jbs.save(tmp_path, {"up.weight": jbs.prepare(q)})
    oracle.assert_same_bytes(jbs.load(tmp_path)["up.weight"], q)


@pytest.mark.parametrize(("format", "shape"), [("uint4_g32", (2, 3, 77)), ("int8_g32", (70, 64))])
def test_any_order_keeps_its_values(tmp_path, rng, format, shape):
    q = reordered.random(rng, *shape, format=format)
    jbs.save(tmp_path, {"up.weight": q, "swapped": q.mT, "row": (row := q[(0,) * (q.ndim - 1)])})
    loaded = jbs.load(tmp_path)
    np.testing.assert_array_equal(reordered.values(loaded["up.weight"]), reordered.values(q))
    np.testing.assert_array_equal(reordered.values(loaded["swapped"]), reordered.values(q).mT)
    np.testing.assert_array_equal(reordered.values(loaded["row"]), reordered.values(row))
    round_trip(tmp_path, loaded)


@pytest.mark.parametrize("kind", ["", "_asymmetric", "_actorder"])
def test_it_writes_what_compressed_tensors_writes(tmp_path, kind):
    source = FIXTURES / "integers" / f"compressed_tensors{kind}"
    (ours,) = round_trip(tmp_path, jbs.load(source))["config_groups"].values()
    checkpoint_files.assert_same(checkpoint_files.read(tmp_path), checkpoint_files.read(source))
    (theirs,) = checkpoint_files.config(source)["quantization_config"]["config_groups"].values()
    assert ours["weights"].items() <= theirs["weights"].items()


def test_gptqs_own_config_goes_with_its_weights(tmp_path):
    folder = checkpoint_files.copy("integers/autogptq_desc_act", tmp_path)
    (folder / "quant_config.json").write_text(json.dumps({"notes": "the user's own"}))
    checkpoint, tensors = jbs.Checkpoint(folder), jbs.load(folder)
    checkpoint.save(tmp_path / "copy", {})
    checkpoint_files.assert_same(jbs.load(tmp_path / "copy"), tensors)
    assert not (tmp_path / "copy" / "quantize_config.json").exists()
    assert round_trip(folder, tensors)["quant_method"] == "compressed-tensors"
    assert checkpoint_files.snapshot(folder).keys() == {"config.json", "model.safetensors", "quant_config.json"}


def test_a_saved_order_cannot_go_missing(tmp_path):
    jbs.save(tmp_path, jbs.load(FIXTURES / "integers" / "gptqmodel"))
    tensors, header = checkpoint_files.read(tmp_path), safetensors_file.read_header(tmp_path / "model.safetensors")
    del tensors["up.weight_g_idx"]
    checkpoint_files.write(tmp_path, tensors, metadata=header.metadata)
    checkpoint_files.assert_refused(tmp_path, "up.weight_g_idx is missing")
