"""`save`, pickle and Orbax give back exactly what they were given."""

import json
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jax_blockscale as jbs
from jax_blockscale.checkpoints.files import safetensors_file
from support import checkpoint_files, meshes
from support.checkpoint_files import BF16, FIXTURES
from support.oracles import oracle

VERSION_1 = FIXTURES / "version_1"
VERSION_1_FORMATS = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8", "nvfp4")
VERSION_1_FORMATS += ("fp8_1x128", "fp8_128x128", "fp8_row")


@pytest.fixture(scope="module")
def samples():
    """Returns tensors of every format, under other tools' names and our own."""
    return jbs.load(VERSION_1)


def round_trip(folder, tensors):
    jbs.save(folder, tensors)
    checkpoint_files.assert_same(jbs.load(folder), tensors)


def test_a_version_1_file_opens_whole(samples):
    expected = np.load(VERSION_1 / "expected.npz")
    described = json.loads((VERSION_1 / "expected.json").read_text())
    assert samples.keys() == set(expected)
    for name, tensor in samples.items():
        layout = [tensor.format, tensor.axis] if isinstance(tensor, jbs.QuantizedArray) else [None, None]
        assert [*layout, tensor.dtype.name] == described[name]
        np.testing.assert_array_equal(oracle.values(tensor), expected[name], strict=True)
    assert {format for format, _, _ in described.values()} == {None, *VERSION_1_FORMATS}


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_format_round_trips(tmp_path, rng, format):
    # 131 elements end inside a block, and for FP4 and FP6 inside a byte.
    stacked = oracle.random_quantized(rng, format, (2, 130, 131))
    round_trip(tmp_path, {"stacked": stacked, "stacked.weight": stacked.mT})
    assert checkpoint_files.config(tmp_path) == {"quantization_config": {"quant_method": "jax_blockscale"}}


def test_quantized_arrays_round_trip(tmp_path, rng):
    x = rng.normal(size=(3, 37)).astype(np.float16)
    x[0, -1], x[1] = np.nan, 0
    vector, empty = jbs.quantize(x[0], "mxfp8"), jbs.quantize(x[:0], "nvfp4")
    round_trip(tmp_path, {"a.weight": jbs.quantize(x, "nvfp4"), "vector": vector, "empty": empty})


def test_plain_arrays_round_trip(tmp_path):
    tensors = {name: np.ones(3, dtype) for name, dtype in safetensors_file.DTYPES.items()}
    others = {"scalar": np.float32(2), "empty": np.ones((0, 2)), "ü/strided": np.arange(6).reshape(2, 3).T}
    # Names that would be paired in another tool's file.
    lookalikes = {"w_blocks": np.ones((1, 1, 16), np.uint8), "w_scales": np.ones((1, 1), np.uint8)}
    with jax.enable_x64():
        round_trip(tmp_path, tensors | others | lookalikes)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    header = safetensors_file.read_header(tmp_path / "model.safetensors")
    assert all(tensor.offset % tensor.dtype.itemsize == 0 for tensor in header.tensors)


def test_prepared_and_sharded_arrays_are_saved_packed(tmp_path, rng):
    q, sharding = oracle.random_quantized(rng, "nvfp4", (6, 64)), NamedSharding(meshes.make("auto"), P("data", "model"))
    placed, plain = jbs.device_put(q, sharding), jnp.arange(32).reshape(4, 8)
    jbs.save(tmp_path, {"sharded": placed, "both": jbs.prepare(placed), "plain": jax.device_put(plain, sharding)})
    checkpoint_files.assert_same(jbs.load(tmp_path), {"sharded": q, "both": q, "plain": plain})


def test_a_tensor_scale_survives_being_written_as_its_reciprocal(tmp_path):
    scale = np.float32(7) / np.float32(2688)
    scale = next(each for each in scale * np.arange(1, 99, dtype=np.float32) if 1 / (1 / each) != each)
    q = jbs.from_packed(np.full((2, 8), 0x77, np.uint8), np.full((2, 1), 0x7E, np.uint8), "nvfp4", tensor_scale=scale)
    round_trip(tmp_path, {"up.weight": q})
    np.testing.assert_array_equal(checkpoint_files.read(tmp_path)["up.weight_global_scale"], [1 / scale], strict=True)


def test_an_edited_tensor_scale_counts(tmp_path):
    q = jbs.from_packed(np.full((2, 8), 0x22, np.uint8), np.full((2, 1), 0x38, np.uint8), "nvfp4", tensor_scale=0.3)
    jbs.save(tmp_path, {"up.weight": q, "up.input_scale": np.float32(0.3)})
    edits = {"up.weight_global_scale": np.float32([4]), "up.input_global_scale": np.float32([8])}
    metadata = safetensors_file.read_header(tmp_path / "model.safetensors").metadata
    loaded = jbs.load(checkpoint_files.write(tmp_path, checkpoint_files.read(tmp_path) | edits, metadata=metadata))
    np.testing.assert_array_equal(oracle.values(loaded["up.weight"]), np.full((2, 16), 0.25))
    assert loaded["up.input_scale"] == 0.125


def test_fused_matrices_with_their_own_tensor_scales_are_kept_and_reported(tmp_path, rng, caplog):
    x = rng.normal(size=(4, 32)).astype(BF16)
    shared = {f"attn.{name}_proj.weight": jbs.quantize(x, "nvfp4", tensor_scale=0.01) for name in "qkv"}
    round_trip(tmp_path, shared | {"attn.o_proj.weight": jbs.quantize(x, "nvfp4")})
    assert not caplog.text
    round_trip(tmp_path, shared | {"attn.v_proj.weight": jbs.quantize(x, "nvfp4")})
    assert "attn.q_proj.weight and attn.v_proj.weight have different tensor scales" in caplog.text


@pytest.mark.parametrize(
    "fixture",
    ["compressed_tensors_mxfp4", "compressed_tensors_mxfp8", "compressed_tensors_nvfp4", "fp8_block", "gpt_oss"],
)
def test_it_writes_what_other_tools_write(tmp_path, fixture):
    folder, theirs = checkpoint_files.copy(fixture, tmp_path), checkpoint_files.read(FIXTURES / fixture)
    round_trip(folder, jbs.load(folder))
    ours = checkpoint_files.read(folder)
    for name in [name for name in theirs if name.endswith("weight_global_scale")]:  # inverted twice
        np.testing.assert_allclose(ours.pop(name), theirs.pop(name), rtol=2.0**-23, strict=True)
    checkpoint_files.assert_same(ours, theirs)

    old, new = checkpoint_files.config(FIXTURES / fixture), checkpoint_files.config(folder)
    old_scheme, new_scheme = old.pop("quantization_config"), new.pop("quantization_config")
    assert new == old
    for key in "quant_method", "format", "quantization_status", "weight_block_size":
        assert new_scheme.get(key) == old_scheme.get(key)
    for name, group in old_scheme.get("config_groups", {}).items():
        new_group = new_scheme["config_groups"][name]
        assert (new_group["targets"], new_group["weights"]) == (group["targets"], group["weights"])
        assert (group["input_activations"] or {}).items() >= (new_group["input_activations"] or {}).items()
        assert bool(group["input_activations"]) == bool(new_group["input_activations"])
    assert new_scheme.keys() >= old_scheme.keys()


@pytest.mark.parametrize(
    ("format", "name", "value", "stored_name", "stored", "inputs"),
    [
        ("nvfp4", "input_global_scale", np.float32([4]), "input_global_scale", 4, ("tensor_group", "local")),
        ("nvfp4", "input_scale", np.float32(0.3), "input_global_scale", 1 / np.float32(0.3), ("tensor_group", "local")),
        ("nvfp4", "input_scale_2", np.float32(0.25), "input_global_scale", 4, ("tensor_group", "local")),
        ("fp8_row", "input_scale", np.float32(3), "input_scale", 3, ("tensor", False)),
        ("fp8_row", "qscale_act", np.array(3, BF16), "input_scale", 3, ("tensor", False)),
    ],
)
def test_scales_of_activations_are_declared(tmp_path, format, name, value, stored_name, stored, inputs):
    q = jbs.quantize(np.ones((2, 32), BF16), format)
    weights = {f"{module}.weight": q for module in ("a", "b", "calibrated")}
    round_trip(tmp_path, weights | {f"calibrated.{name}": value, "self_attn.k_scale": np.float32([2])})
    written, scheme = checkpoint_files.read(tmp_path), checkpoint_files.config(tmp_path)["quantization_config"]
    assert [key for key in written if "input" in key or "act" in key] == [f"calibrated.{stored_name}"]
    np.testing.assert_array_equal(written[f"calibrated.{stored_name}"], np.float32([stored]), strict=True)
    usual, calibrated = scheme["config_groups"].values()
    assert (usual["targets"], usual["input_activations"], calibrated["targets"][0]) == (["Linear"], None, "calibrated")
    assert (calibrated["input_activations"]["strategy"], calibrated["input_activations"]["dynamic"]) == inputs
    assert scheme["kv_cache_scheme"]["num_bits"] == 8
    if format == "fp8_row":  # all its rows have one scale
        assert (calibrated["weights"]["strategy"], written["calibrated.weight_scale"].shape) == ("tensor", (1,))


@pytest.mark.parametrize(("format", "name"), [("fp8_row", "input_global_scale"), ("mxfp8", "input_scale")])
def test_a_scale_that_another_format_left_behind_is_not_declared(tmp_path, format, name):
    round_trip(tmp_path, {"up.weight": jbs.quantize(np.ones((2, 32), BF16), format), f"up.{name}": np.float32([2])})
    scheme = checkpoint_files.config(tmp_path)["quantization_config"]
    assert scheme["config_groups"]["group_0"]["input_activations"] is None


def test_block_fp8_stacks_keep_their_public_names(tmp_path, rng):
    name = "layers.0.mlp.experts.down_proj"
    round_trip(tmp_path, {name: oracle.random_quantized(rng, "fp8_128x128", (2, 128, 256))})
    assert checkpoint_files.read(tmp_path).keys() == {name, f"{name}_scale_inv"}
    assert checkpoint_files.config(tmp_path)["quantization_config"]["quant_method"] == "fp8"


def test_the_config_alone_describes_mixed_formats(tmp_path, samples):
    formats = ["mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "fp8_1x128", "fp8_128x128", "fp8_row"]
    tensors = {f"{format}.weight": samples[f"{format}.weight"] for format in formats}
    jbs.save(tmp_path, tensors)
    checkpoint_files.edit_header(tmp_path / "model.safetensors", lambda header: header.pop("__metadata__"))
    checkpoint_files.assert_same(jbs.load(tmp_path), tensors)


def test_it_replaces_another_tools_checkpoint(tmp_path):
    folder = checkpoint_files.copy("modelopt_nvfp4", tmp_path)
    round_trip(folder, {"w": np.ones(2, BF16)})
    assert "quantization_config" not in checkpoint_files.config(folder)
    assert not (folder / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", "3", "format version 3, but this jax_blockscale reads only up to 2"),
        ("quantized", "[", "jax_blockscale.quantized is damaged"),
        (
            "quantized",
            '{"w": {"format": "mxfp4", "shape": [1, 32], "axis": -1, "dtype": "float32", "data": "d", "scales": "s"}}',
            "w: d is missing",
        ),
    ],
)
def test_metadata_that_cannot_be_read(tmp_path, key, value, message):
    jbs.save(tmp_path, {})
    path = tmp_path / "model.safetensors"
    checkpoint_files.edit_header(path, lambda header: header["__metadata__"].update({f"jax_blockscale.{key}": value}))
    with pytest.raises(ValueError, match=message):
        jbs.load(tmp_path)


def test_bad_input_changes_nothing(tmp_path, samples):
    folder, q = checkpoint_files.copy("fp8_block", tmp_path), samples["mxfp4.weight"]
    for tensors, error, message in [
        ([q], TypeError, "tensors must be a mapping"),
        ({1: q}, TypeError, "must be strings"),
        ({"layer": {"w": q}}, TypeError, "layer: it must be an array"),
        ({"text": np.array(["a"])}, TypeError, "text: safetensors cannot hold its dtype"),
        ({"a.weight": q, "a.weight_scale": np.ones(1)}, ValueError, "both be stored as a.weight_scale"),
        ({"__metadata__": np.ones(1)}, ValueError, "both be stored as __metadata__"),
    ]:
        with pytest.raises(error, match=message):
            jbs.save(folder, tensors)
    with pytest.raises(TypeError, match="w: it is being traced"):
        jax.eval_shape(lambda q: jbs.save(folder, {"w": q}), q)
    with pytest.raises(NotADirectoryError, match="names a file"):
        jbs.save(folder / "model.safetensors", {"w": q})
    assert checkpoint_files.snapshot(folder) == checkpoint_files.snapshot(FIXTURES / "fp8_block")


def test_pickle(samples):
    tensors = samples | {"prepared": jbs.prepare(samples["nvfp4.weight"])}
    checkpoint_files.assert_same(pickle.loads(pickle.dumps(tensors)), tensors)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax
def test_orbax(tmp_path, samples):
    import orbax.checkpoint as ocp  # slow to import

    prepared = {"w": jbs.prepare(samples["nvfp4.weight"])}
    tensors = jbs.unprepare(prepared | {"other": samples["mxfp6_e3m2.stacked"]})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "packed", tensors)
        checkpointer.save(tmp_path / "prepared", prepared)
        checkpointer.wait_until_finished()
        checkpoint_files.assert_same(checkpointer.restore(tmp_path / "packed", tensors), tensors)
        # A prepared array's leaves are named for their layout, so they restore into no other.
        other_layout = jbs.prepare(samples["mxfp4.weight"], input_format="mxfp8", target="sm90")
        for target in tensors["w"], other_layout:
            with pytest.raises(ValueError, match="tree structures do not match"):
                checkpointer.restore(tmp_path / "prepared", {"w": target})
