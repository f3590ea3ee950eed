"""A damaged or unknown checkpoint is refused from its headers, by an error that names the tensor and the cause."""

import json

import gguf
import numpy as np
import pytest

import jax_blockscale as jbs
from support import checkpoint_files
from support.checkpoint_files import BF16, E4M3, FIXTURES, assert_refused

UP = "model.layers.0.mlp.up_proj"
EXPERTS = "model.layers.0.mlp.experts.down_proj"


def edited(tmp_path, fixture, changes):
    """Returns a copy of the fixture with the tensors in `changes`, where None removes one."""
    tensors = checkpoint_files.read(FIXTURES / fixture) | changes
    return checkpoint_files.write(
        checkpoint_files.copy(fixture, tmp_path), {name: x for name, x in tensors.items() if x is not None}
    )


@pytest.mark.parametrize(
    ("fixture", "name", "tensor", "message"),
    [
        ("gpt_oss", f"{EXPERTS}_scales", None, f"{EXPERTS}_blocks: its scales, {EXPERTS}_scales, are missing"),
        ("gpt_oss", f"{EXPERTS}_blocks", None, f"{EXPERTS}_scales is a scale, but"),
        ("gpt_oss", f"{EXPERTS}_scales", np.ones((4, 5, 96), np.uint8), r"has shape \(4, 5, 96\), .* \(4, 96, 5\)"),
        ("gpt_oss", f"{EXPERTS}_blocks", np.ones((4, 96, 10, 8), np.uint8), "mxfp4 blocks are"),
        ("gpt_oss", EXPERTS, np.ones(1), f"another tensor is also called {EXPERTS}"),
        ("fp8_block", f"{UP}.weight_scale_inv", None, f"{UP}.weight: its scales are missing"),
        ("fp8_block", f"{UP}.weight_scale_inv", np.ones((3, 3), BF16), rf"{UP}.weight_scale_inv has shape \(3, 3\)"),
        ("fp8_block", f"{UP}.weight_scale", np.ones((2, 2), BF16), "two sets of scales"),
        ("fp8_block", f"{UP}.weight", np.ones((192, 160), BF16), f"{UP}.weight_scale_inv is a scale, but"),
        ("modelopt_nvfp4", f"{UP}.weight_scale_2", None, f"{UP}.weight: its tensor scale is missing"),
        ("modelopt_nvfp4", f"{UP}.weight_scale_2", np.ones(2, np.float32), r"weight_scale_2 has shape \(2,\)"),
        ("modelopt_nvfp4", f"{UP}.pre_quant_scale", np.ones(64, BF16), f"{UP}.pre_quant_scale changes"),
        ("compressed_tensors_mxfp4", f"{UP}.weight_scale", None, f"{UP}.weight_packed: its scales are missing"),
        ("compressed_tensors_mxfp4", f"{UP}.weight_scale", np.ones((96, 2), E4M3), "its tensor scale is missing"),
        ("compressed_tensors_mxfp4", f"{UP}.weight_global_scale", np.ones(1, BF16), "global_scale is a scale, but"),
        ("compressed_tensors_mxfp8", f"{UP}.weight_zero_point", np.ones((96, 2), E4M3), "weight_zero_point changes"),
    ],
)
def test_tensors_that_do_not_fit_together(tmp_path, fixture, name, tensor, message):
    assert_refused(edited(tmp_path, fixture, {name: tensor}), message)


def test_an_empty_weight_of_countless_rows(tmp_path):
    changes = {f"{UP}.weight": np.ones((2**40, 0), np.uint8), f"{UP}.weight_scale": np.ones((2**40, 0), E4M3)}
    assert_refused(edited(tmp_path, "modelopt_nvfp4", changes), f"{UP}.weight: it is empty, but .* bytes of scales")


def test_a_global_scale_of_zero(tmp_path):
    folder = edited(tmp_path, "compressed_tensors_nvfp4", {f"{UP}.weight_global_scale": np.float32([0])})
    with pytest.raises(ValueError, match=f"{UP}.weight_global_scale is a divisor"):
        jbs.load(folder)


def test_a_signed_gguf_scale(tmp_path):
    with pytest.raises(ValueError, match="w: a block's scale has its sign bit set"):
        jbs.load(checkpoint_files.write_gguf(tmp_path / "w.gguf", {"w": (np.full((1, 36), 0x80, np.uint8), "NVFP4")}))


def _group(**weights):
    return {"config_groups": {"0": {"weights": weights}}, "format": "pack-quantized"}


@pytest.mark.parametrize(
    ("fixture", "changes", "message"),
    [
        ("fp8_block", {"quant_method": "quip"}, "quant_method quip is an unknown scheme"),
        ("fp8_block", {"weight_block_size": [64, 64]}, "unknown scheme; the config has .* 64 x 64"),
        ("fp8_block", {"weight_block_size": [96, 96]}, "each 96 x 96, in float32, are an unknown scheme"),
        ("fp8_block", {"weight_block_size": [0, 128]}, "malformed: a block has two positive sizes"),
        ("quark_mxfp6_e3m2", None, "no quantization_config"),
        ("quark_mxfp4", {"global_quant_config": {"weight": [{}, {"is_scale_quant": False}]}}, "unknown scheme"),
        ("modelopt_nvfp4", {"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ is an unknown scheme"),
        ("compressed_tensors_mxfp4", _group(type="int", num_bits=4, group_size=32), "int4 .* unknown scheme"),
        ("compressed_tensors_mxfp4", _group(type="float", num_bits=4, symmetric=False), "asymmetric"),
        ("compressed_tensors_mxfp4", {"config_groups": {"0": "MXFP4"}}, "quantization_config is malformed"),
        ("compressed_tensors_mxfp4", {"config_groups": {"0": {"weights": 1}}}, "must be a JSON object"),
        ("compressed_tensors_mxfp4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed_tensors_mxfp4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
    ],
)
def test_unknown_schemes(tmp_path, fixture, changes, message):
    folder = checkpoint_files.copy(fixture, tmp_path)
    scheme = changes and checkpoint_files.config(folder)["quantization_config"] | changes
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    assert_refused(folder, rf"^model\.layers\.0\.[\w.]+: .*{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{,}", "is not valid JSON"),
        ("[]", "must hold a JSON object"),
        pytest.param("[" * 10**5, ".* nested too deeply", id="deep"),
    ],
)
def test_a_damaged_config(tmp_path, text, message):
    (checkpoint_files.copy("fp8_block", tmp_path) / "config.json").write_text(text)
    assert_refused(tmp_path / "fp8_block", f"config.json {message}")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda contents: contents[:-3], "b ends 3 bytes past the end of the file"),
        (lambda contents: contents[:20], "its header claims"),
        (lambda contents: b"", "its header claims"),
        (lambda contents: b"\xff" * 8 + contents[8:], "its header claims 18446744073709551615 bytes"),
        (lambda contents: contents + b"\0", "1 bytes follow"),
        (lambda contents: contents.replace(b'"b"', b'"a"'), "a is listed twice"),
        (lambda contents: contents.replace(b"{", b"\xff"), "its header is damaged"),
        (lambda contents: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file(tmp_path, damage, message):
    checkpoint_files.write(tmp_path, {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)})
    path = tmp_path / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path, f"model.safetensors: .*{message}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [2**40], "data_offsets": [8, 8 + 2**42]}, "b ends .* past the end"),
        ({"shape": [3]}, "b is F32 .* takes 12 bytes, but has 8"),
        ({"data_offsets": [4, 12]}, "b overlaps"),
        ({"shape": [-2, -1]}, "b needs a dtype, a shape and two offsets"),
        ({"dtype": "F3"}, "b has the unsupported dtype F3"),
        ({"shape": [2] + [1] * 70}, "b has 71 axes"),
        ({"shape": [2**70, 0], "data_offsets": [8, 8]}, "b is empty, but its other axes are too long"),
    ],
)
def test_a_header_that_is_wrong(tmp_path, changes, message):
    checkpoint_files.write(tmp_path, {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)})
    checkpoint_files.edit_header(tmp_path / "model.safetensors", lambda header: header["b"].update(changes))
    assert_refused(tmp_path, message)


def test_an_index_that_is_wrong(tmp_path):
    outside = checkpoint_files.write(tmp_path, {"a": np.ones(1)}) / "model.safetensors"
    folder = checkpoint_files.write(tmp_path / "model", {"b": np.ones(1)}, file="b.safetensors")
    for file, message in [
        *((file, "outside its folder") for file in ("../model.safetensors", "x/../../y", "..\\y", str(outside))),
        ("b.safetensors", "does not hold it"),
    ]:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))
        assert_refused(folder, f"puts a in .*{message}")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "b" * 5000}}))
    assert_refused(folder, "puts a in .* does not exist", FileNotFoundError)


def test_a_folder_without_one_checkpoint(tmp_path):
    assert_refused(tmp_path, "holds no .safetensors or .gguf file", FileNotFoundError)
    for name in "ab":
        checkpoint_files.write_gguf(tmp_path / f"{name}.gguf", {"w": np.ones(1, np.float32)})
    assert_refused(tmp_path, "several GGUF checkpoints, a.gguf, b.gguf")
    for name in "ab":
        checkpoint_files.write(tmp_path, {"w": np.ones(1)}, file=f"{name}.safetensors")
    assert_refused(tmp_path, "w is stored twice, in a.safetensors and in b.safetensors")


def test_an_unknown_truncated_or_partial_gguf(tmp_path):
    path, mxfp4 = tmp_path / "model.gguf", (np.zeros((2, 17), np.uint8), "MXFP4")
    assert_refused(
        checkpoint_files.write_gguf(path, {"w": (np.zeros((1, 292), np.uint8), "Q8_K")}), "w: it is Q8_K, an unknown"
    )
    assert_refused(
        checkpoint_files.write_gguf(path, {"w.weight": mxfp4, "w.scale": np.float32([2])}), "w.scale multiplies"
    )
    contents = checkpoint_files.write_gguf(path, {"first": mxfp4, "last": mxfp4}).read_bytes()
    for damaged, message in (contents[:-40], "last ends 10 bytes past"), (contents[:50], "its header: .*truncated"):
        path.write_bytes(damaged)
        assert_refused(path, message)
    checkpoint_files.write_gguf(path, {"first": mxfp4, "last": mxfp4}, split_max_tensors=1)
    assert_refused(tmp_path / "model-00001-of-00002.gguf", "one of 2 parts")


@pytest.mark.parametrize(
    ("offset", "message"), [(0, "b overlaps"), (36, "b leaves a gap"), (2**64 - 8, "b ends .* past the end")]
)
def test_a_gguf_tensor_out_of_its_place(tmp_path, offset, message):
    path = checkpoint_files.write_gguf(
        tmp_path / "model.gguf", {"a": np.ones(3, np.float32), "b": np.ones(3, np.float32)}
    )
    gguf.GGUFReader(path, "r+").tensors[1].field.parts[-1][0] = offset
    assert_refused(path, message)
