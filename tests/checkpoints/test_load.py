"""`load` reads each tool's layout, and gives that tool's own values or those that the format defines."""

import json

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import jax_blockscale as jbs
from support import checkpoint_files
from support.checkpoint_files import BF16, E4M3, E8M0, FIXTURES, random_codes
from support.operands import host_normal
from support.oracles import oracle

FORMATS = {
    "compressed_tensors_mxfp4": "mxfp4",
    "compressed_tensors_mxfp8": "mxfp8_e4m3",
    "compressed_tensors_nvfp4": "nvfp4",
    "fp8_block": "fp8_128x128",
    "gguf_mxfp4": "mxfp4",
    "gpt_oss": "mxfp4",
    "modelopt_nvfp4": "nvfp4",
    "quark_mxfp4": "mxfp4",
    "quark_mxfp6_e3m2": "mxfp6_e3m2",
}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(*groups):
    config_groups = {
        str(i): {"targets": targets, "weights": {"type": "float", **weights}}
        for i, (targets, weights) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": config_groups}


def fp8(**weights):
    return compressed((["Linear"], {"num_bits": 8, **weights}))


def quark(dtype):
    return {"weight": {"dtype": dtype, "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}}


QUARK = {"quant_method": "quark", "global_quant_config": quark("fp4")}
MODELOPT_MIXED = MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m": {"quant_algo": "MXFP8"}}}
COMPRESSED_MIXED = compressed(
    (["Linear"], {"num_bits": 4, "group_size": 16}), (["re:.*up$"], {"num_bits": 8, "group_size": 32})
)


@pytest.mark.parametrize("fixture", FORMATS)
def test_other_tools_files(fixture):
    tensors, expected = jbs.load(FIXTURES / fixture), np.load(FIXTURES / fixture / "expected.npz")
    assert {name for name, tensor in tensors.items() if isinstance(tensor, jbs.QuantizedArray)} == set(expected)
    for name, values in expected.items():
        q = tensors[name]
        assert (q.format, q.shape, q.axis, q.dtype) == (FORMATS[fixture], values.shape, -1, BF16)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(q))
        # Each expected element times its scale was rounded to float32, as is the reciprocal of a global scale.
        tolerance = {"nvfp4": 2.0**-23, "fp8_128x128": 2.0**-24}.get(q.format, 0)
        np.testing.assert_allclose(oracle.values(q), values, rtol=tolerance, atol=0)


def test_bytes_are_kept_and_the_rest_comes_as_stored():
    stored = checkpoint_files.read(FIXTURES / "modelopt_nvfp4")
    tensors = jbs.load(FIXTURES / "modelopt_nvfp4/model.safetensors")
    for name in [name for name, tensor in tensors.items() if isinstance(tensor, jbs.QuantizedArray)]:
        data, scales, tensor_scale = tensors.pop(name).to_packed()
        np.testing.assert_array_equal(data, stored.pop(name), strict=True)
        np.testing.assert_array_equal(scales, stored.pop(f"{name}_scale").view(np.uint8), strict=True)
        np.testing.assert_array_equal(tensor_scale, stored.pop(f"{name}_scale_2"))
    assert "model.layers.0.mlp.up_proj.input_scale" in stored
    checkpoint_files.assert_same(tensors, stored)


def test_a_weight_that_ends_inside_a_block_multiplies(rng):
    w = jbs.load(FIXTURES / "fp8_block")["model.layers.0.mlp.up_proj.weight"].T
    x = host_normal(rng, 2, 160, dtype=BF16)
    oracle.assert_product(jbs.matmul(x, w), x, w)


@pytest.mark.parametrize(
    ("data", "name", "value", "scheme"),
    [
        ("weight", "weight_scale_2", 1 / 2688, MODELOPT),
        ("weight_packed", "weight_global_scale", [2688], compressed((["Linear"], {"num_bits": 4, "group_size": 16}))),
    ],
)
def test_tensor_scale_is_not_inverted(tmp_path, data, name, value, scheme):
    tensors = {
        data: np.full((1, 8), 0x77, np.uint8),
        "weight_scale": np.full((1, 1), 448, E4M3),
        name: np.float32(value),
    }
    checkpoint_files.write(tmp_path, {f"up.{key}": tensor for key, tensor in tensors.items()}, scheme)
    q = jbs.load(tmp_path)["up.weight"]
    np.testing.assert_allclose(oracle.values(q), np.ones((1, 16)), rtol=2.0**-24)


def test_nibble_order(tmp_path):
    block = np.uint8([127, 0x21] + [0] * 15)
    from_gguf = jbs.load(checkpoint_files.write_gguf(tmp_path / "w.gguf", {"w": (block[None], "MXFP4")}))["w"]
    np.testing.assert_array_equal(oracle.values(from_gguf), [[0.5] + [0] * 15 + [1] + [0] * 15])
    from_gpt_oss = jbs.load(
        checkpoint_files.write(tmp_path, {"w_blocks": block[None, None, 1:], "w_scales": block[None, :1]})
    )["w"]
    np.testing.assert_array_equal(oracle.values(from_gpt_oss), [[0.5, 1] + [0] * 30])


def test_gpt_oss_under_its_original_names(tmp_path):
    stored, name = checkpoint_files.read(FIXTURES / "gpt_oss"), "model.layers.0.mlp.experts.gate_up_proj"
    checkpoint_files.write(
        tmp_path, {f"block.0.mlp.mlp1_weight.{part}": stored[f"{name}_{part}"] for part in ("blocks", "scales")}
    )
    ((key, q),) = jbs.load(tmp_path).items()
    assert key == "block.0.mlp.mlp1_weight"
    np.testing.assert_array_equal(oracle.values(q), np.load(FIXTURES / "gpt_oss/expected.npz")[name])


@pytest.mark.parametrize(
    ("format", "dtype", "scales_name", "scales_dtype", "scheme"),
    [
        ("mxfp4", np.int8, "scale", E8M0, FP8 | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}),
        ("mxfp4", np.uint8, "weight_scale", np.uint8, MODELOPT | {"quant_algo": "W4A8_MXFP4_FP8"}),
        ("mxfp6_e2m3", np.uint8, "weight_scale", np.uint8, QUARK | {"layer_quant_config": {"*.up": quark("fp6_e2m3")}}),
        ("mxfp8_e4m3", E4M3, "weight_scale", np.uint8, MODELOPT | {"quant_algo": "MXFP8"}),
        ("mxfp8_e4m3", E4M3, "weight_scale", np.uint8, MODELOPT_MIXED),
        ("mxfp8_e4m3", E4M3, "weight_scale", np.uint8, COMPRESSED_MIXED),
    ],
)
def test_mx_layouts(tmp_path, rng, format, dtype, scales_name, scales_dtype, scheme):
    (data, values), scales = random_codes(rng, format, (3, 64)), np.uint8([[0, 254], [127, 255], [120, 130]])
    checkpoint_files.write(
        tmp_path, {"m.up.weight": data.view(dtype), f"m.up.{scales_name}": scales.view(scales_dtype)}, scheme
    )
    ((name, q),) = jbs.load(tmp_path).items()
    assert (name, q.format) == ("m.up.weight", format)
    np.testing.assert_array_equal(oracle.values(q), values * oracle.E8M0[scales].repeat(32, axis=1))


@pytest.mark.parametrize(
    ("format", "block", "scales_name", "scales_dtype", "scheme"),
    [
        ("fp8_128x128", (128, 128), "weight_scale_inv", BF16, FP8),
        ("fp8_128x128", (128, 128), "scale", E8M0, FP8),
        ("fp8_128x128", (128, 128), "weight_scale", np.float32, fp8(strategy="block", block_structure=[128, 128])),
        ("fp8_1x128", (1, 128), "weight_scale", np.float16, fp8(strategy="group", group_size=128)),
        ("fp8_row", (1, 160), "weight_scale", BF16, fp8(strategy="channel")),
        ("fp8_row", (1, 160), "weight_scale", np.float32, MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("fp8_row", (130, 160), "weight_scale", np.float32, fp8(strategy="tensor")),
        ("fp8_row", (130, 160), "weight_scale", np.float32, {"quant_method": "fp8"}),
    ],
)
def test_fp8_layouts(tmp_path, rng, format, block, scales_name, scales_dtype, scheme):
    data, values = random_codes(rng, format, (130, 160))
    scales = rng.uniform(0.01, 9, (-(-130 // block[0]), -(-160 // block[1]))).astype(scales_dtype)
    checkpoint_files.write(
        tmp_path, {"up.weight": data.view(E4M3), f"up.{scales_name}": scales}, scheme, torch_dtype="float16"
    )
    q = jbs.load(tmp_path)["up.weight"]
    assert (q.format, q.dtype) == (format, np.float16)
    spread = np.kron(scales.astype(np.float64), np.ones(block))[:130, :160]
    np.testing.assert_array_equal(oracle.values(q), values * spread)


def test_modelopt_stacked_experts_are_transposed(tmp_path, rng):
    data, values = random_codes(rng, "nvfp4", (2, 32, 32))
    scales, tensor_scale = rng.uniform(1, 9, (2, 32, 2)).astype(E4M3), np.float32([0.5, 3])
    stored = {"": data.mT, "_weight_scale": scales.mT, "_weight_scale_2": tensor_scale}
    checkpoint_files.write(
        tmp_path, {f"experts.down_proj{suffix}": tensor for suffix, tensor in stored.items()}, MODELOPT
    )
    expected = values * scales.astype(np.float64).repeat(16, axis=-1) * tensor_scale[:, None, None]
    np.testing.assert_array_equal(oracle.values(jbs.load(tmp_path)["experts.down_proj"]), expected)


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1}], ids=["whole", "split"])
def test_gguf_nvfp4(tmp_path, rng, options):
    blocks, norm = rng.integers(0, 256, (2, 3, 72), np.uint8), rng.normal(size=4).astype(BF16)
    blocks[..., [0, 1, 2, 3, 36, 37, 38, 39]] &= 0x7F
    blocks[0, 0, :4] = 0, 1, 0x7E, 0x7F
    tensors = {"a.weight": (blocks, "NVFP4"), "a.scale": np.float32([0.25, 3]), "b.weight": (blocks[0], "NVFP4")}
    checkpoint_files.write_gguf(tmp_path / "model.gguf", tensors | {"norm": (norm.view(np.uint8), "BF16")}, **options)
    loaded, values = jbs.load(tmp_path), gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4).astype(np.float64)
    np.testing.assert_array_equal(oracle.values(loaded.pop("a.weight")), values * [[[0.25]], [[3]]])
    np.testing.assert_array_equal(oracle.values(loaded.pop("b.weight")), values[0])
    checkpoint_files.assert_same(loaded, {"norm": norm})


def _case_swapped(value):
    if isinstance(value, dict):
        return {key: _case_swapped(each) for key, each in value.items()}
    return value.swapcase() if isinstance(value, str) else value


def _only_needed_keys(value):
    needed = {"quantization_config", "quant_method", "format", "quant_algo"}
    needed |= {"global_quant_config", "weight", "dtype", "group_size"}  # Quark's
    return (
        {key: _only_needed_keys(each) for key, each in value.items() if key in needed}
        if isinstance(value, dict)
        else value
    )


@pytest.mark.parametrize("fixture", [fixture for fixture in FORMATS if "gguf" not in fixture])
def test_configs_as_people_save_them(tmp_path, fixture):
    folder, expected = checkpoint_files.copy(fixture, tmp_path), jbs.load(FIXTURES / fixture)
    config = checkpoint_files.config(folder)
    for text in (
        "\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n"),
        json.dumps(_case_swapped(config)),
        json.dumps(json.loads(json.dumps(config), parse_int=float)),
        json.dumps(json.loads(json.dumps(config), parse_int=str)),
        json.dumps(_only_needed_keys(config)),
        json.dumps({"text_config": config}),
    ):
        (folder / "config.json").write_bytes(text.encode())
        checkpoint_files.assert_same(jbs.load(folder), expected)


@pytest.mark.parametrize("removed", ["config.json", "hf_quant_config.json"])
def test_either_of_modelopts_configs_will_do(tmp_path, removed):
    folder = checkpoint_files.copy("modelopt_nvfp4", tmp_path)
    (folder / removed).unlink()
    checkpoint_files.assert_same(jbs.load(folder), jbs.load(FIXTURES / "modelopt_nvfp4"))


def test_plain_tensors_that_look_quantized(tmp_path):
    tensors = {
        "a.weight": np.ones((2, 2), ml_dtypes.float8_e5m2),
        "norm.weight": np.ones((2, 2), BF16),
        "norm.scale": np.ones(2, BF16),
        "mask": np.ones((2, 2), np.bool_),
        "free_blocks": np.ones((2, 2), np.uint8),
        "empty": np.ones((0, 3), np.float16),
        "scalar": np.int32(3),
    }
    checkpoint_files.assert_same(jbs.load(checkpoint_files.write(tmp_path, tensors)), tensors)


def test_wide_dtypes_lose_nothing(tmp_path):
    positions = jbs.load(checkpoint_files.write(tmp_path, {"positions": np.arange(3, dtype=np.int64)}))["positions"]
    np.testing.assert_array_equal(positions, np.arange(3, dtype=np.int32), strict=True)
    for wide in np.int64([2**31]), np.float64([0.1]), np.float64([1e300]):
        checkpoint_files.write(tmp_path, {"wide": wide})
        with pytest.raises(ValueError, match=f"wide: its {wide.dtype} values do not fit .* JAX_ENABLE_X64"):
            jbs.load(tmp_path)
        with jax.enable_x64():
            checkpoint_files.assert_same(jbs.load(tmp_path), {"wide": wide})
