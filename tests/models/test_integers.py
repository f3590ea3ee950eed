"""Models run integer checkpoints packed, with the logits of their dequantized weights, and save them again."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.cli.main import main
from jax_blockscale.models.layers.linear import Linear
from support import checkpoint_files, reordered, tiny_models

TOKENS = tiny_models.tokens(1, 8)
ONE_LAYER = {"num_hidden_layers": 1, "mlp_only_layers": [], "first_k_dense_replace": 0}
THOROUGH = pytest.mark.thorough

pytestmark = pytest.mark.usefixtures("on_cpu")


def is_chosen(name):
    return "_proj" in name and name.endswith(".weight")


def write(folder, family, layout, agree=True, **options):
    """Writes a checkpoint, and beside it a plain one of its values. With `agree`, one input has one order."""
    plain = tiny_models.write(folder / "plain", family, jnp.float16, **ONE_LAYER)
    tensors, values = checkpoint_files.read(plain), {}
    for index, name in enumerate(filter(is_chosen, sorted(tensors))):
        parent, own = name.rsplit(".", 2)[:2]
        seed = [*parent.encode(), own in ("o_proj", "down_proj")] if agree else index
        stored, scheme, values[name] = checkpoint_files.integer_weight(
            np.random.default_rng(seed), tensors.pop(name), layout, **options
        )
        tensors |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in stored.items()}
    packed = checkpoint_files.write(folder / "packed", tensors, scheme, **checkpoint_files.config(plain))
    return packed, checkpoint_files.write(plain, jax.tree.map(np.float32, checkpoint_files.read(plain) | values))


def tolerance(dtype, logits):
    """Returns how far a logit may be from float32's. 16-bit activations round once or more in every layer."""
    return 1e-4 if dtype == jnp.float32 else 4 * float(jnp.finfo(dtype).eps) * np.abs(logits).max()


def assert_runs_as(model, plain):
    """Checks the logits against those of float32 weights."""
    dtype = model.decoder.blocks[0].attention.dtype
    expected = np.asarray(models.load(plain, dtype=jnp.float32)(TOKENS))
    np.testing.assert_allclose(model(TOKENS), expected, rtol=0, atol=tolerance(dtype, expected))


def assert_saves(model, folder, plain):
    """Checks that what the model saves is still packed, and has exactly the values of the `plain` checkpoint."""
    model.save(folder)
    saved, expected = jbs.load(folder), checkpoint_files.read(plain)
    assert saved.keys() == expected.keys()
    for name, tensor in saved.items():
        assert isinstance(tensor, jbs.QuantizedArray) == is_chosen(name)
        np.testing.assert_array_equal(reordered.values(tensor), expected[name], err_msg=name)


def products(model):
    """Returns the number of products by integer weights, after checking that nothing is expanded or repacked."""
    reports = jbs.explain(lambda model: model(TOKENS), model)
    assert "dequantize" not in [report.op for report in reports]
    packed = [report for report in reports if "int" in report.config.get("w", "")]
    assert all(report.config["prepared"] for report in packed)
    return len(packed)


@pytest.mark.parametrize(
    ("family", "layout", "dtype", "options"),
    [
        pytest.param("qwen2", "awq", jnp.float16, {"group_size": 128}, marks=THOROUGH),
        ("llama", "gptq", jnp.float16, {"desc_act": True}),
        pytest.param("llama", "gptq", jnp.bfloat16, {"desc_act": True, "symmetric": True}, marks=THOROUGH),
        pytest.param("qwen3_moe", "compressed-tensors", jnp.float32, {"desc_act": True}, marks=THOROUGH),
        pytest.param("qwen3_moe", "gptq_v2", jnp.float16, {"group_size": 64}, marks=THOROUGH),
        pytest.param("qwen3_moe", "awq", jnp.bfloat16, {}, marks=THOROUGH),
        pytest.param("qwen3", "compressed-tensors", jnp.float32, {"bits": 8, "symmetric": True}, marks=THOROUGH),
        pytest.param("mistral", "gptq", jnp.float16, {"group_size": -1}, marks=THOROUGH),
        pytest.param("gemma3_text", "gptq", jnp.float32, {"desc_act": True}, marks=THOROUGH),
    ],
)
def test_checkpoints_run_packed_and_fused(family, layout, dtype, options, tmp_path):
    packed, plain = write(tmp_path, family, layout, **options)
    model = models.load(packed, dtype=dtype)
    assert isinstance(model.decoder.blocks[0].attention.qkv, Linear)
    assert products(model) == 4
    assert_runs_as(model, plain)
    assert_saves(model, tmp_path / "saved", plain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout", "dtype", "options"),
    [
        ("qwen2", "awq", jnp.float16, {"group_size": 128}),
        ("llama", "awq", jnp.bfloat16, {}),
        ("llama", "compressed-tensors", jnp.bfloat16, {"symmetric": True}),
        ("llama", "gptq", jnp.bfloat16, {"desc_act": True, "symmetric": True}),
        ("qwen3_moe", "gptq", jnp.float16, {"desc_act": True, "agree": False}),
        ("qwen3", "compressed-tensors", jnp.float32, {"bits": 8, "symmetric": True}),
    ],
)
def test_a_gpu_runs_checkpoints_and_decodes(family, layout, dtype, options, tmp_path):
    packed, plain = write(tmp_path, family, layout, **options)
    reference, prompts = models.load(plain, dtype=jnp.float32), tiny_models.prompts(20, 3, 9, 1, 5)
    expected = np.asarray(reference(TOKENS))
    with jax.default_device(jax.devices("gpu")[0]):
        model = models.load(packed, dtype=dtype)
        np.testing.assert_allclose(model(TOKENS), expected, rtol=0, atol=tolerance(dtype, expected))
        answers = [*model.generate(prompts, max_tokens=6), *model.generate(prompts[:1], max_tokens=6)]
    # Each of two logits may be off by the tolerance.
    tiny_models.assert_is_greedy(reference, [*prompts, prompts[0]], answers, 2 * tolerance(dtype, expected))


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        ("qwen3_moe", "Explicit", jnp.float32),
        pytest.param("qwen3_moe", None, jnp.float16, marks=THOROUGH),
        pytest.param("qwen3_moe", "Auto", jnp.bfloat16, marks=THOROUGH),
        pytest.param("llama", None, jnp.float32, marks=THOROUGH),
        pytest.param("llama", "Explicit", jnp.float16, marks=THOROUGH),
        pytest.param("llama", "Auto", jnp.float32, marks=THOROUGH),
    ],
)
def test_orders_that_differ_and_meshes(family, kind, dtype, tmp_path, caplog):
    packed, plain = write(tmp_path, family, "gptq", agree=False, desc_act=True)
    mesh = kind and jax.make_mesh((2,), ("x",), (AxisType[kind],), devices=jax.devices("cpu")[:2])
    model = models.load(packed, dtype=dtype, mesh=mesh)
    assert not caplog.text
    assert_runs_as(model, plain)
    assert_saves(model, tmp_path / "saved", plain)


@THOROUGH
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_generation_and_adapters(family, tmp_path):
    packed, plain = write(tmp_path, family, "gptq", desc_act=True)
    model, expected = (tiny_models.with_random_adapters(models.load(x, dtype=jnp.float32)) for x in (packed, plain))
    tiny_models.assert_is_greedy(expected, given := tiny_models.prompts(5), model.generate(given, max_tokens=4))
    model.merge_lora()
    model.save(tmp_path / "merged")
    np.testing.assert_allclose(models.load(tmp_path / "merged", dtype=jnp.float32)(TOKENS), expected(TOKENS), atol=1e-4)


@THOROUGH
@pytest.mark.parametrize("pattern", ["*.down_proj.weight", "*_proj.weight"])
def test_requantizing_with_calibration_starts_from_the_values(pattern, tmp_path):
    packed, plain = write(tmp_path, "qwen3_moe", "gptq", agree=False, desc_act=True)
    options = {"format": {pattern: "mxfp8"}, "dtype": jnp.float32, "calibration": tiny_models.tokens(2, 64)}
    model, expected = (models.load(each, **options) for each in (packed, plain))
    errors, wanted = ([error.before for error in each.calibration_errors] for each in (model, expected))
    np.testing.assert_allclose(errors, wanted, rtol=0.05)


@pytest.mark.parametrize(
    ("family", "dtype", "format"),
    [
        ("llama", jnp.float16, "uint4_g128"),
        pytest.param("qwen3_moe", jnp.bfloat16, "uint4_g64", marks=THOROUGH),
        pytest.param("qwen2", jnp.float32, "int8_g32", marks=THOROUGH),
        pytest.param("deepseek_v3", jnp.bfloat16, "int4_g32", marks=THOROUGH),
    ],
)
def test_quantizing_while_loading(family, dtype, format, tmp_path):
    source = tiny_models.write(tmp_path / "source", family, dtype, **ONE_LAYER)
    model = models.load(source, format=format, dtype=jnp.float32)
    model.save(tmp_path / "model")
    assert main(["quantize", str(source), str(tmp_path / "command"), "--format", format]) == 0
    assert checkpoint_files.snapshot(tmp_path / "model") == checkpoint_files.snapshot(tmp_path / "command")
    plain = checkpoint_files.write(tmp_path / "plain", reordered.expanded(jbs.load(tmp_path / "model")))
    shutil.copy(source / "config.json", plain)
    assert_runs_as(model, plain)


@pytest.mark.parametrize("option", ["input_format", "cache_format"])
def test_only_weights_take_them(option, tmp_path):
    with pytest.raises(ValueError, match="int8_g32"):
        models.load(tmp_path / "never_read", **{option: "int8_g32"})
