"""Models load from other tools' checkpoints, apply or refuse each key of a config, and use only the public API."""

import ast
import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.nnx import QuantizedParam
from support import tiny_models
from support.paths import FIXTURES
from support.tiny_models import CONFIGS, YARN, edit

CHECKPOINTS = FIXTURES / "checkpoints"
SCALED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
# Each model is a checkpoint with changes to its config.
LLAMAS = {
    "llama3": (
        "compressed_tensors_nvfp4",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "qwen3": ("fp8_block", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "mistral": ("modelopt_nvfp4", {"model_type": "mistral", "sliding_window": 5}),
}
TOKENS = tiny_models.tokens(1, 8)

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "llama")


def formats_of(module):
    return [variable.get_value().format for _, variable in nnx.to_flat_state(nnx.state(module, QuantizedParam))]


@pytest.mark.parametrize("name", LLAMAS)
def test_other_tools_checkpoints_give_transformers_logits(name, tmp_path):
    checkpoint, changes = LLAMAS[name]
    edit(shutil.copytree(CHECKPOINTS / checkpoint, tmp_path / name) / "config.json", **changes)
    expected = np.load(FIXTURES / "llama_logits.npz")
    logits = models.load(tmp_path / name, dtype=jnp.float32)(expected["tokens"])
    np.testing.assert_allclose(logits, expected[name], rtol=0, atol=2e-6)


def test_gpt_oss_gives_transformers_logits():
    expected = np.load(CHECKPOINTS / "gpt_oss/logits.npz")
    logits = models.load(CHECKPOINTS / "gpt_oss", dtype=jnp.float32)(expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-5)
    errors = models.load(CHECKPOINTS / "gpt_oss")(expected["tokens"]) - expected["logits"]
    assert (np.linalg.norm(errors, axis=-1) < 0.01 * np.linalg.norm(expected["logits"], axis=-1)).all()


@pytest.mark.parametrize("name", ["compressed_tensors_mxfp8", "quark_mxfp4", "quark_mxfp6_e3m2"])
def test_a_quantized_checkpoint_stays_packed(name):
    stored = {tensor.format for tensor in jbs.load(CHECKPOINTS / name).values() if hasattr(tensor, "format")}
    assert set(formats_of(models.load(CHECKPOINTS / name))) == {each for each in stored if isinstance(each, jbs.Format)}


def test_a_name_leaves_tables_plain_and_a_function_is_asked_about_them():
    assert formats_of(tiny_models.model("gpt_oss", format="mxfp4")) == ["mxfp4"] * 8
    asked = {}
    model = tiny_models.model("gpt_oss", format=lambda name, w: asked.setdefault(name, w.shape) and "mxfp8")
    assert formats_of(model) == ["mxfp8_e4m3"] * 12
    assert asked["lm_head.weight"] == (320, 128)
    assert asked["model.layers.1.mlp.experts.down_proj"] == (4, 128, 64)


def test_formats_may_differ_within_a_joined_layer_and_among_experts(tmp_path, caplog):
    def format(name, weight):
        return None if "k_proj" in name else "mxfp8" if "up_proj" in name or "embed" in name else "nvfp4"

    source = tiny_models.write(tmp_path / "plain", "qwen3_moe")
    mixed = models.load(source, format=format, dtype=jnp.float32)
    assert "experts under model.layers.1.mlp.experts. differ in format" in caplog.text
    mixed.save(tmp_path / "mixed")
    jbs.save(tmp_path / "mixed", jbs.dequantize(jbs.load(tmp_path / "mixed"), jnp.float32))
    np.testing.assert_allclose(mixed(TOKENS), models.load(tmp_path / "mixed", dtype=jnp.float32)(TOKENS), atol=1e-4)


def test_experts_that_are_blocked_along_their_outputs(tmp_path):
    tensors = jbs.load(source := tiny_models.write(tmp_path, "gpt_oss", jnp.float32))
    stacks = {name: jbs.quantize(x, "mxfp4").mT for name, x in tensors.items() if x.ndim == 3}
    jbs.save(source, tensors | {name: jbs.dequantize(q).mT for name, q in stacks.items()})
    expected = models.load(source, dtype=jnp.float32)(TOKENS)
    jbs.save(source, tensors | stacks)
    np.testing.assert_array_equal(models.load(source, dtype=jnp.float32)(TOKENS), expected)


def test_it_holds_no_more_than_a_few_plain_tensors(llama):
    def format(name, weight):
        most.append(sum(x.dtype == jnp.bfloat16 and x.ndim == 2 for x in jax.live_arrays()))
        return "mxfp4"

    most = []
    models.load(llama, format=format)
    assert len(most) == 16
    assert max(most) <= most[0] + 1


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2"}, 'model_type="gpt2", but it must be "llama" or'),
        ("llama", {"model_type": ["llama"]}, "model_type="),
        ("llama", {"hidden_act": "relu2"}, 'hidden_act="relu2"'),
        ("llama", {"hidden_size": "128"}, 'hidden_size="128", but it must be an integer'),
        ("llama", {"vocab_size": None}, "vocab_size=null"),
        ("llama", {"num_key_value_heads": 3}, "does not divide the 4 query heads"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, 'rope_scaling has rope_type="longrope"'),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta=0.1"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "factor=4.0"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "no factor"),
        ("llama", {"rope_parameters": "yarn"}, "must be a JSON object"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("llama", {"is_causal": False}, "is_causal=false"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "layer_types="),
        ("mistral", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "from 1 to 4"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func="softmax"'),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"n_group": 3}, "does not divide the 8 experts"),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(family, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny_models.model(family, changes=changes)


def test_tensors_must_fit_the_config(folder):
    tensors = jbs.load(folder)
    ignored = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.enorm.weight", "lm_head.input_scale"]
    ignored += ["model.layers.0.self_attn.k_proj.k_bias", "model.layers.0.mlp.up_proj.act_scale"]
    jbs.save(folder, tensors | dict.fromkeys(ignored, np.ones(1, np.float32)))
    assert models.load(folder).vocab_size == 320
    for changed, message in [
        (tensors | {"model.layers.1.mlp.up_proj.bias": np.ones(256)}, "has model.layers.1.mlp.up_proj.bias, which"),
        (tensors | {"model.norm.weight": np.ones(3)}, r"model.norm.weight has the shape \(3,\), but .* \(128,\)"),
        (tensors | {"model.norm.weight": np.ones(128, np.int32)}, "model.norm.weight is int32"),
        ({name: x for name, x in tensors.items() if "lm_head" not in name}, "has no lm_head.weight"),
    ]:
        jbs.save(folder, changed)
        with pytest.raises(ValueError, match=message):
            models.load(folder)


def test_a_tied_table_may_be_stored_under_either_name(tmp_path):
    expected = models.load(tiny_models.write(tmp_path, "qwen2"))(TOKENS)
    jbs.save(tmp_path, {name.replace("model.embed_tokens", "lm_head"): x for name, x in jbs.load(tmp_path).items()})
    np.testing.assert_array_equal(models.load(tmp_path)(TOKENS), expected)


def test_files_as_editors_save_them_and_broken_ones(folder):
    text = json.dumps(CONFIGS["llama"] | {"eos_token_id": 7}, indent=2).replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        (folder / "config.json").write_bytes(text.encode(encoding))
        assert models.load(folder).end_tokens == (7,)
    for name in "tokenizer.json", "config.json":
        (folder / name).write_text("{")
        with pytest.raises(ValueError, match=f"{name} is not"):
            models.load(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        models.load(folder)


def test_the_end_tokens_of_the_generation_config_count_first(folder):
    edit(folder / "config.json", eos_token_id=7)
    for listed, expected in ([8, 9], (8, 9)), (0, (0,)), (None, (7,)):
        edit(folder / "generation_config.json", eos_token_id=listed)
        assert models.load(folder).end_tokens == expected


def test_yarn_lengthens_the_context():
    changes = {"num_hidden_layers": 1, "rope_scaling": YARN | {"original_max_position_embeddings": 512}}
    assert tiny_models.model("llama", changes=changes).context == 4096


def test_wrong_options_are_refused_before_anything_is_read():
    for options, message in [
        ({"format": "int3"}, "not a format"),
        ({"cache_format": "int3"}, "not a format"),
        ({"dtype": jnp.int8}, "dtype must be"),
        ({"mesh": 4}, "mesh must be"),
        ({"scale_rule": "mse"}, "needs a format"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            models.load("absent", **options)


def test_progress_goes_to_stderr(llama, capsys):
    models.load(llama, progress=True)
    out, err = capsys.readouterr()
    assert (out, err.split()[0]) == ("", "Loading")


def test_the_models_import_only_public_names():
    trees = [ast.parse(path.read_text("utf-8")) for path in pathlib.Path(models.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {name for name in modules if name.startswith("jax_blockscale") and ".models" not in name}
    assert ours == {"jax_blockscale", "jax_blockscale.nnx"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in attributes if getattr(node.value, "id", "") == "jbs"} <= set(jbs.__all__)
