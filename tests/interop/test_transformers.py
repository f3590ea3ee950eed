"""transformers and compressed-tensors load what we export. `make interop` runs this in an environment of its own."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors import compressors, quantization

import jax_blockscale as jbs
from jax_blockscale.cli.main import main
from support import checkpoint_files
from support.oracles import oracle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # torch's own

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "vocab_size": 96, "initializer_range": 0.08}
# A K of 200 ends inside a block of every format.
VISION = SIZES | {"intermediate_size": 200, "image_size": 8, "patch_size": 4, "initializer_range": 0.08}
IMAGE_TOKEN = 95
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)),
    "tied": lambda: transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**TEXT, tie_word_embeddings=True)),
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=4)),
    "qwen_moe": lambda: transformers.Qwen2MoeForCausalLM(
        transformers.Qwen2MoeConfig(
            **TEXT, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, shared_expert_intermediate_size=128
        )
    ),
    "gpt_oss": lambda: transformers.GptOssForCausalLM(
        transformers.GptOssConfig(**TEXT, num_local_experts=4, num_experts_per_tok=2)
    ),
    "llava": lambda: transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**VISION),
            text_config=transformers.LlamaConfig(**TEXT),
            image_token_index=IMAGE_TOKEN,
            vision_feature_layer=-1,
        )
    ),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=96, d_model=128, d_kv=4, d_ff=256, num_layers=1, num_heads=32)
    ),
}
FORMATS = ("nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8_row", "fp8_1x128", "fp8_128x128")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Returns a function that gives a model's class and the folder that transformers has saved it in."""
    made = {}

    def original(name):
        if name not in made:
            torch.manual_seed(0)
            model, folder = MODELS[name]().to(torch.bfloat16), tmp_path_factory.mktemp(name)
            model.save_pretrained(folder)
            made[name] = type(model), folder
        return made[name]

    return original


def export(source, folder, format, *options):
    assert main(["quantize", str(source), str(folder), "--format", format, *options]) == 0
    return folder


def logits(kind, folder, dtype):
    model, loading = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(loading.values()), loading
    tokens, pixels = torch.arange(3, 23)[None], torch.linspace(-2, 2, 192).reshape(1, 3, 8, 8).cos().to(dtype)
    inputs = {
        "vit": {"pixel_values": pixels},
        "llava": {"pixel_values": pixels, "input_ids": torch.where(tokens < 7, IMAGE_TOKEN, tokens)},
        "t5": {"input_ids": tokens, "decoder_input_ids": tokens},
    }
    with torch.no_grad():
        return model(**inputs.get(model.config.model_type, {"input_ids": tokens})).logits.double().numpy()


def with_our_values(source, exported, folder, dtype):
    """Writes the source's model with the values that we load from the export in place of its weights."""
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name, q in jbs.load(exported).items():
        if isinstance(q, jbs.QuantizedArray):
            values = torch.tensor(oracle.values(q)).to(dtype)
            tensors[name] = (values.mT if values.ndim == 3 else values).contiguous()  # gpt-oss's are [E, K, N]
    shutil.copytree(source, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_our_logits(kind, source, exported):
    """Checks that transformers gives the same logits for the export as for the values that we load from it."""
    # compressed-tensors dequantizes packed weights to bfloat16, which holds MX values exactly but rounds NVFP4's.
    formats = {q.format for q in jbs.load(exported).values() if isinstance(q, jbs.QuantizedArray)}
    dtype = torch.float32 if all(format.startswith("fp8") for format in formats) else torch.bfloat16
    expected = logits(kind, with_our_values(source, exported, exported.parent / "expected", dtype), dtype)
    tolerance = (2.0**-5 if "nvfp4" in formats else 2.0**-16) * np.abs(expected).max()
    np.testing.assert_allclose(logits(kind, exported, dtype), expected, rtol=0, atol=tolerance)
    assert np.abs(logits(kind, source, dtype) - expected).max() > 2 * tolerance  # the weights could be told apart


def assert_decompressed(exported):
    """Checks each weight that compressed-tensors' own decompressor gives against ours."""
    config = json.loads((exported / "config.json").read_text())["quantization_config"]
    (group,) = quantization.QuantizationConfig.model_validate(copy.deepcopy(config)).config_groups.values()
    compressor = compressors.BaseCompressor.get_value_from_registry(group.format)
    stored = safetensors.torch.load_file(exported / "model.safetensors")
    weights = {name: q for name, q in jbs.load(exported).items() if isinstance(q, jbs.QuantizedArray)}
    assert any(".experts." in name for name in weights)
    for name, q in weights.items():
        own = {key.rpartition(".")[2]: tensor for key, tensor in stored.items() if key.startswith(name)}
        theirs = compressor.decompress(own, group)["weight"].double().numpy()
        np.testing.assert_allclose(theirs, oracle.values(q), rtol=2.0**-7, atol=0, err_msg=name)


@pytest.mark.parametrize(
    ("model", "format"),
    [
        *((model, format) for model in ("llama", "llava") for format in FORMATS),
        *((model, format) for model in ("mixtral", "qwen_moe") for format in ("mxfp4", "fp8_row", "fp8_128x128")),
        *((model, "nvfp4") for model in ("tied", "gpt_oss", "vit")),
        *(("llama", format) for format in ("int4_g128", "uint4_g32", "int8_g32")),
        ("mixtral", "int4_g32"),
        ("t5", "mxfp8"),  # transformers' T5 cannot be built without a `weight` in each layer
    ],
)
def test_a_default_export(original, tmp_path, model, format):
    kind, source = original(model)
    assert_our_logits(kind, source, export(source, tmp_path / "out", format))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "uint4_g64"])
def test_experts_that_transformers_itself_misreads(original, tmp_path, format):
    assert_decompressed(export(original("mixtral")[1], tmp_path / "out", format))


def test_reordered_groups_are_refused_and_not_misread(original, tmp_path):
    kind, source = original("llama")
    folder = shutil.copytree(source, tmp_path / "model")
    checkpoint_files.rewrite_as_integers(folder, "gptq", desc_act=True)
    jbs.save(folder, jbs.load(folder))
    with pytest.raises(ValueError, match="actorder='group' has been removed"):
        kind.from_pretrained(folder)


def test_partial_blocks_that_transformers_itself_misreads(tmp_path, rng):
    source = checkpoint_files.write(
        tmp_path / "in", {"up.weight": rng.normal(size=(192, 160)).astype(checkpoint_files.BF16)}
    )
    exported = export(source, tmp_path / "out", "fp8_128x128")
    stored = safetensors.torch.load_file(exported / "model.safetensors")
    block = checkpoint_files.config(exported)["quantization_config"]["weight_block_size"]
    weights = quantization.QuantizationArgs(type="float", num_bits=8, strategy="block", block_structure=block)
    theirs = compressors.BaseCompressor.get_value_from_registry("float-quantized").decompress(
        {"weight": stored["up.weight"], "weight_scale": stored["up.weight_scale_inv"]},
        quantization.QuantizationScheme(targets=["Linear"], weights=weights),
    )
    ours = oracle.values(jbs.load(exported)["up.weight"])
    np.testing.assert_allclose(theirs["weight"].double().numpy(), ours, rtol=2.0**-24, atol=0)


@pytest.mark.parametrize(
    ("model", "format", "options"),
    [
        ("llama", "nvfp4", ["--max-shard-size", "100KB"]),
        ("llama", "mxfp8", ["--include", "lm_head.weight", "--include", "*.mlp.*"]),
        ("llava", "mxfp4", ["--exclude", "*.layers.0.*"]),
        ("llava", "mxfp4", ["--include", "*.q_proj.weight"]),
        ("llava", "mxfp4", ["--include", "*vision*.self_attn.*.weight", "--include", "*language*.1.self_attn.*"]),
        ("vit", "mxfp8", ["--exclude", "*.layer.1.*", "--exclude", "*.query.*"]),
        ("gpt_oss", "mxfp4", ["--include", "*.experts.*_proj"]),
    ],
)
def test_a_chosen_part(original, tmp_path, model, format, options):
    kind, source = original(model)
    assert_our_logits(kind, source, export(source, tmp_path / "out", format, *options))


def test_several_formats_in_one_file(original, tmp_path):
    kind, source = original("llava")
    export(source, tmp_path / "first", "nvfp4")
    assert_our_logits(
        kind, source, export(tmp_path / "first", tmp_path / "out", "fp8_row", "--include", "*.down_proj.*")
    )


@pytest.mark.parametrize("fixture", ["modelopt_nvfp4", "compressed_tensors_nvfp4"])
def test_scales_of_activations_reach_their_layers(tmp_path, fixture):
    folder = checkpoint_files.copy(fixture, tmp_path)
    jbs.save(folder, tensors := jbs.load(folder))
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    name = "model.layers.0.mlp.up_proj"
    divisor = tensors[f"{name}.input_global_scale"] if "compressed" in fixture else 1 / tensors[f"{name}.input_scale"]
    assert model.get_submodule(name).input_global_scale.item() == divisor.item()


@pytest.mark.parametrize("model", ["mixtral", "qwen_moe", "gpt_oss", "llava"])
def test_the_gpu_path_of_fp8_converts_just_what_is_quantized(original, tmp_path, model):
    """On a CPU, transformers dequantizes whatever has scales, and so would not show a wrong list."""
    kind, source = original(model)
    exported = export(source, tmp_path / "out", "fp8_128x128", "--exclude", "*.layers.0.*")
    config = transformers.AutoConfig.from_pretrained(exported)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config.quantization_config, pre_quantized=True)
    with torch.device("meta"):
        quantizer._process_model_before_weight_loading(built := kind(config))
    converted = {name for name, module in built.named_modules() if type(module).__name__.startswith("FP8")}
    layer = "model.language_model.layers.1" if model == "llava" else "model.layers.1"
    expected = {f"{layer}.self_attn.{each}_proj" for each in "qkvo"}
    mlp = {"llava": "mlp", "qwen_moe": "mlp.shared_expert"}.get(model)
    expected |= {f"{layer}.{mlp}.{each}_proj" for each in ("gate", "up", "down") if mlp}
    assert converted == expected | ({f"{layer}.mlp.experts"} if model in ("mixtral", "qwen_moe") else set())
