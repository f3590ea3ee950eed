"""`load` tells published layouts apart by their dtypes and shapes, where their configs do not."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

import jax_blockscale as jbs
from support import checkpoint_files
from support.checkpoint_files import BF16, E4M3, E8M0, FIXTURES, assert_refused, random_codes
from support.oracles import oracle

LAYERS = {
    "comfy_mxfp8": "mxfp8_e4m3",
    "comfy_nvfp4": "nvfp4",
    "modelopt_fp8_block": "fp8_128x128",
    "modelopt_gpt_oss_fp8": "fp8_row",
    "modelopt_gpt_oss_mxfp4": "mxfp4",
    "modelopt_llama4_fp8": "fp8_row",
    "modelopt_llama4_nvfp4": "nvfp4",
    "modelopt_mxfp4": "mxfp4",
    "modelopt_swizzled": "nvfp4",
    "modelopt_w4a8_nvfp4": "nvfp4",
    "quark_nvfp4": "nvfp4",
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MIXED = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "0": {"targets": ["re:.*up$"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}},
        "1": {"targets": ["re:.*up$"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}},
    },
}
MISTRAL = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def spread(scales, block, shape):
    """Returns the scale of each element of an array of `shape`."""
    rows, columns = (np.arange(size) // length for size, length in zip(shape[-2:], block, strict=True))
    return scales.astype(np.float64)[..., rows[:, None], columns]


def powers_of_two(rng, shape):
    """Returns scales that every scale dtype holds exactly."""
    return 2.0 ** rng.integers(-5, 6, shape)


@pytest.mark.parametrize("fixture", LAYERS)
def test_layers_from_other_tools_writers(fixture):
    """Each value is the one that was quantized, within the format's rounding."""
    originals = np.load(FIXTURES / "layers/originals.npz")
    weights = {name: q for name, q in jbs.load(FIXTURES / "layers" / fixture).items() if q.ndim > 1}
    assert {f"{fixture}/{name}" for name in weights} == {key for key in originals if key.startswith(f"{fixture}/")}
    for name, q in weights.items():
        original = originals[f"{fixture}/{name}"].view(BF16).astype(np.float64)
        assert (q.format, q.shape) == (LAYERS[fixture], original.shape)
        values, original = (x if q.axis == -1 else x.mT for x in (oracle.values(q), original))
        largest = np.abs(original).reshape(*original.shape[:-1], -1, 32).max(-1).repeat(32, -1)
        # ModelOpt's FP8 goes through bfloat16, and so rounds twice.
        bound = largest / 4 if "fp4" in q.format else np.abs(original) * (2.0**-4 + 2.0**-7) + largest * 2.0**-14
        assert np.all(np.abs(values - original) <= bound), name


@pytest.mark.parametrize(
    ("format", "block", "name", "dtype", "scheme"),
    [
        ("fp8_row", (1, 256), "weight_scale", BF16, MIXED),
        ("nvfp4", (1, 16), "weight_scale", E4M3, MIXED),
        ("mxfp4", (1, 32), "weight_scale", "bytes", modelopt("W4A16_MXFP4")),
        ("fp8_row", (256, 256), "weight_scale", np.float32, modelopt("W8A16_FP8")),
        ("fp8_128x128", (128, 128), "weight_scale", np.float32, modelopt("FP8_BLOCK_SCALES", group_size=128)),
        ("nvfp4", (1, 32), "weight_scale", E4M3, modelopt("W4A8_NVFP4_FP8", group_size=32)),
        ("nvfp4", (1, 16), "weight_scale", E4M3, modelopt("MXFP8", moe_quant_algo="NVFP4")),
        ("nvfp4", (1, 16), "weight_scale", E4M3, modelopt("MIXED_PRECISION")),
        ("mxfp8_e4m3", (1, 32), "weight_scale_inv", "bytes", {"quant_method": "mxfp8"}),
        ("mxfp8_e4m3", (32, 32), "scale", E8M0, FP8 | {"weight_block_size": [32, 32]}),
        ("mxfp8_e4m3", (32, 32), "scale", np.float32, FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}),
        ("fp8_128x128", (128, 128), "weight_scale_inv", "bytes", FP8),
        ("fp8_128x128", (256, 128), "weight_scale_inv", BF16, FP8 | {"weight_block_size": [256, 128]}),
        ("fp8_1x128", (64, 128), "weight_scale_inv", BF16, FP8 | {"weight_block_size": [64, 128]}),
        ("nvfp4", (1, 16), "weight_scale", E4M3, FP8 | {"moe_quant_algo": "NVFP4"}),
        ("mxfp4", (1, 32), "weight_scale", "bytes", FP8 | {"store_dtype": "mxfp4"}),
        ("fp8_row", (1, 256), "weight_scale", np.float32, {"quant_method": "fbgemm_fp8"}),
        ("fp8_row", (256, 256), "qscale_weight", BF16, MISTRAL),
        ("fp8_128x128", (128, 128), "qscale_weight", BF16, MISTRAL | {"qscheme_weight": "BLOCK"}),
        ("fp8_row", (256, 256), "scale_weight", np.float32, None),
        ("fp8_128x128", (128, 128), "weight_scale_inv", np.float32, None),
        ("nvfp4", (1, 16), "weight_scale", E4M3, None),
        ("mxfp8_e5m2", (1, 32), "weight_scale", E8M0, None),
    ],
)
def test_a_layout(tmp_path, rng, format, block, name, dtype, scheme):
    (data, values), scales = random_codes(rng, format, (256, 256)), powers_of_two(rng, 256 // np.array(block))
    data = data if "fp4" in format else data.view(ml_dtypes.float8_e5m2 if "e5m2" in format else E4M3)
    stored = scales.astype(E8M0).view(np.uint8) if dtype == "bytes" else scales.astype(dtype)
    tensors = {"up.weight": data, f"up.{name}": stored.reshape(()) if stored.size == 1 else stored}
    if format == "nvfp4":
        tensors["up.weight_scale_2"], values = np.float32(3), 3 * values
    if is_mistral := "qformat_weight" in (scheme or {}):
        (tmp_path / "params.json").write_text(json.dumps({"quantization": scheme}))
    ((key, q),) = jbs.load(checkpoint_files.write(tmp_path, tensors, None if is_mistral else scheme)).items()
    assert (key, q.format) == ("up.weight", format)
    np.testing.assert_array_equal(oracle.values(q), values * spread(scales, block, (256, 256)))


def test_float_scales_that_are_not_the_powers_of_two_that_the_config_promises(tmp_path):
    scheme = FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    checkpoint_files.write(tmp_path, {"up.weight": np.ones((32, 32), E4M3), "up.scale": np.float32([[3]])}, scheme)
    with pytest.raises(ValueError, match=r"up\.scale must hold powers of two"):
        jbs.load(tmp_path)


@pytest.mark.parametrize("is_k_first", [False, True])
@pytest.mark.parametrize("hidden", [256, 128, 160], ids=["square gate_up", "square down", "partial blocks"])
def test_a_layers_two_stacks_show_their_order(tmp_path, rng, is_k_first, hidden):
    tensors, expected = {}, {}
    for name, shape in {GATE_UP: (2, 256, hidden), DOWN: (2, hidden, 128)}.items():
        data, values = random_codes(rng, "fp8_128x128", shape)
        scales = rng.uniform(1, 9, -(-np.array(shape) // [1, 128, 128]))
        stored = {name: data.view(E4M3), f"{name}_scale_inv": scales.astype(np.float32)}
        tensors |= {key: x.mT if is_k_first else x for key, x in stored.items()}
        expected[name] = values * spread(scales.astype(np.float32), (128, 128), shape)
    for name, q in jbs.load(checkpoint_files.write(tmp_path, tensors, FP8)).items():
        assert q.axis == -1
        np.testing.assert_array_equal(oracle.values(q), expected[name], strict=True)


@pytest.mark.parametrize(
    ("name", "scales_name", "scales_shape", "scheme", "model_type", "is_swapped"),
    [
        ("moe.up.weight", "moe.up.weight_scale", (2,), modelopt("FP8"), "llama4", False),
        (DOWN, f"{DOWN}_weight_scale", (2,), modelopt("FP8"), "qwen3_moe", False),
        (DOWN, f"{DOWN}_weight_scale", (2, 8), modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "gpt_oss", True),
        (DOWN, f"{DOWN}_scale", (2, 8, 1), {"quant_method": "fbgemm_fp8"}, "llama4", True),
        (DOWN, f"{DOWN}_scale", (2, 8, 1), None, "other", False),
        (DOWN, f"{DOWN}_scale", (2, 1, 8), None, "other", True),
    ],
)
def test_a_square_stack_is_swapped_only_on_evidence(
    tmp_path, rng, name, scales_name, scales_shape, scheme, model_type, is_swapped
):
    (data, values), scales = random_codes(rng, "fp8_row", (2, 8, 8)), powers_of_two(rng, scales_shape)
    tensors = {name: (data.mT if is_swapped else data).view(E4M3), scales_name: scales.astype(np.float32)}
    q = jbs.load(checkpoint_files.write(tmp_path, tensors, scheme, model_type=model_type))[name]
    np.testing.assert_array_equal(oracle.values(q), values * scales.reshape(2, -1, 1))


@pytest.mark.parametrize("shape", [(2, 256, 128), (2, 130, 200)])
def test_square_blocks_serve_either_axis(rng, shape):
    w, x = oracle.random_quantized(rng, "fp8_128x128", shape), rng.normal(size=(2, shape[1])).astype(BF16)
    for each in w, jbs.prepare(w):
        y = jbs.ragged_dot(x, each, np.array([1, 1]))
        for expert in range(2):
            oracle.assert_product(y[expert : expert + 1], x[expert : expert + 1], w[expert])
    oracle.assert_product(jbs.matmul(w[0].T, x.T), w[0].T, x.T)


TILE = {
    "up.weight": np.ones((128, 32), np.uint8),
    "up.weight_scale": np.ones((128, 4), E4M3),
    "up.weight_scale_2": np.float32(1),
}


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (
            {"up.weight": np.ones((2, 48), np.uint8), "up.weight_scale": np.ones((2, 2), np.uint8)},
            None,
            "may be fp6_e2m3 .* or fp6_e3m2 .* no quantization_config says which",
        ),
        ({DOWN: np.ones((2, 8, 8), E4M3), f"{DOWN}_scale": np.ones((2, 8), BF16)}, None, "their rows or their columns"),
        (TILE, {"quantization_config": json.dumps(modelopt("NVFP4"))}, "did not record whether it swizzled"),
    ],
)
def test_a_layout_that_has_two_readings_is_refused(tmp_path, tensors, metadata, message):
    assert_refused(checkpoint_files.write(tmp_path, tensors, metadata=metadata), message)


def test_a_config_says_whether_scales_are_swizzled(tmp_path):
    scales = np.ones((128, 4), E4M3)
    scales[0, 0], scales[1, 0] = 2, 4  # the fifth byte of a tile belongs to row 32
    for layout, row in ("linear", 1), ("swizzled", 32):
        scheme = modelopt("NVFP4", checkpoint_weight_scale_layout=layout)
        checkpoint_files.write(
            tmp_path, TILE | {"up.weight_scale": scales}, scheme, metadata={"quantization_config": "{}"}
        )
        np.testing.assert_array_equal(oracle.values(jbs.load(tmp_path)["up.weight"])[[0, row, 2], 0], [1, 2, 0.5])


@pytest.mark.parametrize(
    ("codes", "dtype", "scale"),
    [
        ("up.weight", E4M3, "up.w_scale"),
        ("up.weight", E4M3, "up.weights_scaling_factor"),
        ("up.weight", np.int8, "up.SCB"),
        ("up.weight", np.int8, "up.weight_scale"),
        ("up.weight", np.uint8, "up.weight.absmax"),
        ("up.weight", np.uint32, "up.scales"),
        ("up.qweight", np.int32, "up.scales"),
        ("up.weight._data", E4M3, "up.weight._scale"),
        ("up._weight_qdata", E4M3, "up._weight_scale"),
        ("table", E4M3, "table_scales"),
    ],
)
def test_codes_never_come_back_without_their_scale(tmp_path, codes, dtype, scale):
    checkpoint_files.write(tmp_path, {codes: np.ones((4, 8), dtype), scale: np.ones(4, np.float32)})
    assert_refused(tmp_path, f"^{codes}: .*unknown scheme")


def test_bytes_beside_the_scale_of_something_else(tmp_path):
    tensors = {"image": np.ones((2, 2), np.uint8), "logit_scale": np.float32(2)}
    tensors |= {"up.weight": np.ones((2, 2), E4M3), "up.input_scale": np.float32(2)}
    checkpoint_files.assert_same(jbs.load(checkpoint_files.write(tmp_path, tensors)), tensors)


def test_gguf_that_mixes_types(tmp_path, rng):
    kinds, x = gguf.GGMLQuantizationType, rng.normal(size=(2, 3, 256)).astype(np.float32)
    blocks = {kind: gguf.quantize(x, kinds[kind]) for kind in ("MXFP4", "Q8_0", "Q4_0", "Q5_1")}
    # The package cannot write these. Bytes below 60 make finite float16 scales.
    blocks |= {
        kind: rng.integers(60, size=(2100, gguf.GGML_QUANT_SIZES[kinds[kind]][1]), dtype=np.uint8)
        for kind in ("Q4_K", "Q6_K")
    }
    tensors = {f"{kind}.weight": (data, kind) for kind, data in blocks.items()} | {"Q8_0.scale": np.float32([2, 8])}
    loaded = jbs.load(checkpoint_files.write_gguf(tmp_path / "model.gguf", tensors, {"tokens": ["a", "bc"]}))
    expected = {f"{kind}.weight": gguf.dequantize(data, kinds[kind]) for kind, data in blocks.items()}
    expected["Q8_0.weight"] *= np.float32([[[2]], [[8]]])
    for name, format in ("MXFP4.weight", "mxfp4"), ("Q4_0.weight", "int4_g32"):
        assert loaded[name].format == format
        np.testing.assert_array_equal(oracle.values(loaded.pop(name)), expected.pop(name))
    checkpoint_files.assert_same(loaded, {name: x.astype(BF16) for name, x in expected.items()})
