"""`load` reads AWQ, GPTQ, compressed-tensors' integers and GGUF's exactly, and refuses what it cannot."""

import json

import gguf
import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import checkpoint_files, meshes, reordered
from support.checkpoint_files import BF16, FIXTURES, INTEGER_LAYOUTS, assert_refused
from support.oracles import oracle

COMPRESSED = "compressed-tensors"
WRITTEN = FIXTURES / "integers"


def write(folder, rng, layout, shape=(24, 256), tensors=None, settings=None, **options):
    """Writes one weight, `up`, with changes to its tensors, where None removes one. Returns its values."""
    stored, scheme, values = checkpoint_files.integer_weight(rng, rng.normal(size=shape), layout, **options)
    stored = {f"up.{leaf}": x for leaf, x in (stored | (tensors or {})).items() if x is not None}
    checkpoint_files.write(folder, stored, scheme | (settings or {}), dtype="float16")
    return values


def assert_holds(q, format, values):
    assert (q.format, q.shape) == (format, values.shape)
    np.testing.assert_array_equal(reordered.values(q), values)


@pytest.mark.parametrize(
    ("fixture", "format", "has_order"),
    [
        ("autoawq", "uint4_g64", False),
        ("autogptq_desc_act", "int4_g32", True),
        ("autogptq_asymmetric", "uint4_g64", False),
        ("autogptq_8_bits", "int8_g32", False),
        ("gptqmodel", "uint4_g32", True),
        ("gptqmodel_v2", "uint4_g32", True),
        ("compressed_tensors", "int4_g128", False),
        ("compressed_tensors_asymmetric", "uint4_g32", False),
        ("compressed_tensors_8_bits", "int8_g32", False),
        ("compressed_tensors_actorder", "int4_g32", True),
    ],
)
def test_what_each_tool_wrote(fixture, format, has_order):
    (name, q), expected = *jbs.load(WRITTEN / fixture).items(), np.load(WRITTEN / "expected.npz")[fixture]
    assert (name, q.order is not None) == ("up.weight", has_order)
    assert_holds(q, format, expected)


@pytest.mark.parametrize(
    ("layout", "shape", "options", "format"),
    [
        *((layout, (24, 256), {"group_size": 128}, "uint4_g128") for layout in INTEGER_LAYOUTS),
        *((layout, (2, 8, 512), {"group_size": 256}, "uint4_g128") for layout in INTEGER_LAYOUTS),
        *((layout, (8, 192), {"group_size": -1}, "uint4_g64") for layout in INTEGER_LAYOUTS),
        ("awq", (8, 192), {"group_size": 96, "scale_dtype": BF16}, "uint4_g32"),
        ("gptq", (8, 192), {"group_size": 128, "desc_act": True}, "uint4_g128"),
        ("gptq", (2, 8, 512), {"group_size": 256, "desc_act": True, "symmetric": True}, "int4_g128"),
        ("gptq_v2", (8, 256), {"bits": 8, "group_size": 128, "desc_act": True, "symmetric": True}, "int8_g32"),
        (COMPRESSED, (5, 77), {"group_size": -1}, "uint4_g32"),
        (COMPRESSED, (5, 77), {"group_size": 32, "desc_act": True}, "uint4_g32"),
        (COMPRESSED, (5, 77), {"group_size": -1, "symmetric": True, "scale_dtype": BF16}, "int4_g32"),
        (COMPRESSED, (5, 77), {"bits": 8, "group_size": -1, "symmetric": True}, "int8_g32"),
    ],
)
def test_sizes_of_groups_and_of_weights(tmp_path, rng, layout, shape, options, format):
    values = write(tmp_path, rng, layout, shape, **options)
    q = jbs.load(tmp_path)["up.weight"]
    assert_holds(q, format, values)
    packed = jax.device_get(q.to_packed())
    assert (q.dtype, packed.scales.dtype) == (np.float16, options.get("scale_dtype", np.float16))
    assert (q.order is not None) == options.get("desc_act", False)
    padding = oracle.unpack(packed.data, options.get("bits", 4))[..., shape[-1] :]
    assert np.all(padding == (0 if packed.zero_points is None else packed.zero_points[..., -1:]))


def test_reordered_groups_give_the_right_product(tmp_path, rng):
    values = write(tmp_path, rng, "gptq", desc_act=True, symmetric=True)
    x = rng.normal(size=(3, 256)).astype(np.float32)
    product = jbs.matmul(x, jbs.Checkpoint(tmp_path)["up.weight"].mT)
    assert np.all(np.abs(product - x @ values.T) <= 2.0**-14 * (np.abs(x) @ np.abs(values.T)))


@pytest.mark.parametrize("desc_act", [False, True])
def test_only_g_idx_says_whether_there_is_an_order(tmp_path, rng, desc_act):
    values = write(tmp_path, rng, "gptq", desc_act=desc_act, settings={"desc_act": not desc_act})
    assert_holds(q := jbs.load(tmp_path)["up.weight"], "uint4_g32", values)
    assert (q.order is not None) == desc_act


@pytest.mark.parametrize(("layout", "desc_act"), [("awq", False), ("gptq", True)])
def test_shards_on_disk_and_on_devices(tmp_path, rng, layout, desc_act):
    values = write(tmp_path / "whole", rng, layout, (4, 16, 64), desc_act=desc_act)
    sharding = NamedSharding(meshes.make("auto"), P("data", "model"))
    q = jbs.load(checkpoint_files.sharded_copy(tmp_path / "whole", tmp_path / "parts"), shardings=sharding)["up.weight"]
    assert_holds(q, "uint4_g32", values)
    assert q.to_packed().zero_points.sharding.is_equivalent_to(sharding, 3)


@pytest.mark.parametrize("layout", ["gptq", COMPRESSED])
def test_the_tensors_choose_among_the_configs_schemes(tmp_path, rng, layout):
    # In compressed-tensors, the first two have tensors of the same shapes.
    kinds = {"int4_g128": (4, 128, True, 256), "int8_g32": (8, 64, True, 128), "uint4_g32": (4, 32, False, 64)}
    tensors, schemes, expected = {}, {}, {}
    for format, (bits, size, symmetric, length) in kinds.items():
        x = rng.normal(size=(8, length))
        stored, schemes[format], expected[format] = checkpoint_files.integer_weight(
            rng, x, layout, bits, size, symmetric
        )
        tensors |= {f"{format}.{leaf}": tensor for leaf, tensor in stored.items()}
    changes = {"dynamic": {f"+:{format}": scheme for format, scheme in schemes.items()} | {"-:head": {}}}
    if layout == COMPRESSED:
        changes = {"config_groups": {format: each["config_groups"]["group_0"] for format, each in schemes.items()}}
    loaded = jbs.load(checkpoint_files.write(tmp_path, tensors, schemes["int4_g128"] | changes))
    for format, values in expected.items():
        assert_holds(loaded[f"{format}.weight"], format, values)


@pytest.mark.parametrize(
    ("layout", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("gptq_v2", "quantize_config.json", {"bits": "4", "group_size": 32.0, "sym": "False", "format": "GPTQ_V2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_a_config_in_the_tools_own_file(tmp_path, rng, layout, file, settings):
    values = write(tmp_path, rng, layout)
    (tmp_path / "config.json").unlink()
    assert_refused(tmp_path, "up.qweight: its integers need a quantization_config of awq or gptq")
    (tmp_path / file).write_text(json.dumps(settings))
    assert_holds(jbs.load(tmp_path)["up.weight"], "uint4_g32", values)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float16, 1), (BF16, 2.0**-40)])
def test_float32_scales_load_only_if_nothing_is_rounded(tmp_path, rng, dtype, factor):
    values = write(tmp_path, rng, COMPRESSED, scale_dtype=dtype)
    tensors = checkpoint_files.read(tmp_path)
    tensors["up.weight_scale"] = tensors["up.weight_scale"].astype(np.float32) * factor
    q = jbs.load(checkpoint_files.write(tmp_path, tensors))["up.weight"]
    assert_holds(q, "uint4_g32", values * factor)
    assert q.to_packed().scales.dtype == dtype
    tensors["up.weight_scale"][-1, -1] *= 1 + 2.0**-20
    with pytest.raises(ValueError, match="weight_scale has float32 values that neither float16 nor bfloat16 holds"):
        jbs.load(checkpoint_files.write(tmp_path, tensors))


@pytest.mark.parametrize(("kind", "format"), [("Q4_0", "int4_g32"), ("Q8_0", "int8_g32")])
def test_gguf(tmp_path, rng, kind, format):
    type = gguf.GGMLQuantizationType[kind]
    shapes = {"stack": (2, 3, 96), "vector": (64,), "large": (130, 4096)}
    blocks = {name: gguf.quantize(rng.normal(size=shape).astype(np.float32), type) for name, shape in shapes.items()}
    path = checkpoint_files.write_gguf(tmp_path / "model.gguf", {name: (data, kind) for name, data in blocks.items()})
    loaded = jbs.load(path)
    for name, data in blocks.items():
        assert_holds(loaded[name], format, gguf.dequantize(data, type))
        assert (loaded[name].dtype, loaded[name].to_packed().scales.dtype) == (BF16, np.float16)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        *(("gptq", {"bits": bits, "symmetric": True}, f"it has {bits}-bit integers, but only") for bits in (2, 3)),
        ("gptq", {"bits": 8}, "it has 8-bit integers with zero points, but only"),
        ("gptq", {"group_size": 16}, "it has groups of 16, but only multiples of 32"),
        ("gptq", {"settings": {"bits": 8}}, r"qweight \(32, 24\), .* do not fit the config, which has uint8"),
        ("gptq", {"settings": {"group_size": 64}}, "do not fit the config"),
        ("gptq", {"settings": {"bits": 0}}, "malformed: an integer cannot have 0 bits"),
        ("gptq", {"settings": {"checkpoint_format": "marlin"}}, "GPTQ's layout as marlin, but only"),
        ("gptq", {"settings": {"is_marlin_format": True}}, "GPTQ's layout as gptq and marlin"),
        ("gptq", {"settings": {"format": "gptq_v2"}}, "GPTQ's layout as gptq and gptq_v2"),
        ("gptq", {"settings": {"rotation": "hadamard"}}, "the config's rotation"),
        ("gptq", {"settings": {"quant_method": "awq", "checkpoint_format": None}}, "do not fit the config"),
        ("gptq", {"desc_act": True, "tensors": {"g_idx": None}}, "but up.g_idx is missing"),
        ("gptq", {"tensors": {"g_idx": np.zeros(256, np.float32)}}, "up.g_idx is float32, but must be int32"),
        ("gptq", {"tensors": {"qzeros": None}}, "up.qzeros is missing"),
        ("gptq", {"tensors": {"qweight": np.zeros((64, 24), np.int16)}}, "up.qweight is int16, but must be int32"),
        ("awq", {"bits": 8}, "it has 8-bit integers with zero points"),
        ("awq", {"settings": {"version": "gemv"}}, "AWQ's layout as gemv, but only gemm"),
        ("awq", {"settings": {"backend": "llm-awq"}}, "AWQ's layout as llm-awq"),
        ("awq", {"settings": {"quant_method": "gptq", "version": None}}, "do not fit the config"),
        ("awq", {"tensors": {"act.scales": np.ones(8, np.float16)}}, "up.act.scales is a scale, but"),
        ("awq", {"tensors": {"pre_quant_scale": np.ones(8, np.float16)}}, "up.pre_quant_scale changes"),
        ("awq", {"tensors": {"weight": np.ones(8, np.float16)}}, "another tensor is also called up.weight"),
    ],
)
def test_what_the_headers_rule_out(tmp_path, rng, layout, options, message):
    write(tmp_path, rng, layout, **options)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("gptq", {"settings": {"sym": True}}, "zero point of .*; the config's sym or checkpoint_format is wrong"),
        ("gptq_v2", {"symmetric": True, "settings": {"checkpoint_format": "gptq"}}, "a zero point of 9"),
        ("gptq", {"tensors": {"qzeros": np.full((8, 3), -9, np.int32)}}, "zero point of 0, which AutoGPTQ writes"),
        ("gptq", {"tensors": {"g_idx": np.arange(256, dtype=np.int32) % 7}}, "does not put 32 inputs in each group"),
        ("gptq", {"tensors": {"g_idx": np.zeros(256, np.int32)}}, "does not put 32 inputs in each group"),
        (COMPRESSED, {"bits": 3, "symmetric": True}, "it has 3-bit integers, but only"),
        (COMPRESSED, {"bits": 8}, "it has 8-bit integers with zero points"),
        (COMPRESSED, {"tensors": {"weight_zero_point": None}}, "do not fit the config, which has uint4"),
        (COMPRESSED, {"tensors": {"weight_zero_point": np.zeros((24, 8), np.int8)}}, "weight_zero_point is int8"),
        (COMPRESSED, {"tensors": {"weight_shape": np.array([23, 256])}}, r"weight_shape holds \(23, 256\)"),
        (COMPRESSED, {"tensors": {"weight_shape": None}}, "up.weight_shape is missing"),
        (COMPRESSED, {"desc_act": True, "tensors": {"weight_g_idx": None}}, "but up.weight_g_idx is missing"),
        (COMPRESSED, {"settings": {"transform_config": {"config_groups": {"u": {}}}}}, "transform_config"),
    ],
)
def test_what_the_values_rule_out(tmp_path, rng, layout, options, message):
    write(tmp_path, rng, layout, **options)
    with pytest.raises(ValueError, match=rf"^up\.\w+: .*{message}"):
        jbs.load(tmp_path)
