"""The models agree with transformers on checkpoints that it wrote, and their adapters with PEFT's."""

import json

import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers

from jax_blockscale import models
from support import tiny_models
from support.tiny_models import CONFIGS, YARN

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # torch's own

TOKENS = tiny_models.tokens(2, 24)
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3 = {
    "model_type": "gemma3",
    "text_config": CONFIGS["gemma3_text"] | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    | {"image_size": 8, "patch_size": 4},
    "mm_tokens_per_image": 4,
}
# Each case is a family with changes to its config.
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 16}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 100.0, "sliding_window": 5}),
    "scaling_wins": ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "yarn_mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5, "beta_fast": 4}}),
    "unused_window": (
        "qwen2",
        {"use_sliding_window": False, "original_max_position_embeddings": 16, "rope_scaling": YARN},
    ),
    "moe_window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "norm_topk_prob": False}),
    "soft_cap": ("gemma3_text", {"final_logit_softcapping": 2.0, "rope_local_base_freq": 50.0, "rope_theta": 900.0}),
    "swiglu": (
        "gpt_oss",
        {"swiglu_alpha": 0.6, "swiglu_limit": 0.5, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "null_rope": ("gpt_oss", {"rope_parameters": None}),
    "no_query_rank": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 0.1}),
}


def write(folder, config, **options):
    """Saves a random model by transformers, from `config` as its author would write it, and returns the model."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    read = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(read, attn_implementation="eager", dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name), 0.1)
    model.save_pretrained(folder, **options)
    return model.eval()


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor(TOKENS), use_cache=False).logits.numpy()


def assert_agrees(model, expected):
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(model(TOKENS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_at_once_and_through_the_cache(family, tmp_path):
    expected = logits_of(write(tmp_path, CONFIGS[family]))
    assert_agrees(model := models.load(tmp_path, dtype=jnp.float32), expected)
    decoder = model.decoder
    caches = decoder.empty_caches(2, 24, 3, None)
    for start in range(0, 24, 3):
        hidden, caches = decoder.hidden(TOKENS[:, start : start + 3], caches)
        np.testing.assert_allclose(decoder.logits(hidden), expected[:, start : start + 3], rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_keys_as_authors_write_them_and_as_transformers_does(variant, tmp_path):
    family, changes = VARIANTS[variant]
    expected = logits_of(write(tmp_path, config := CONFIGS[family] | changes))
    assert_agrees(models.load(tmp_path, dtype=jnp.float32), expected)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_agrees(models.load(tmp_path, dtype=jnp.float32), expected)


@pytest.mark.parametrize("config", [CONFIGS["qwen3_moe"], GEMMA3], ids=["stacked_experts", "multimodal"])
@pytest.mark.parametrize("original_names", [True, False])
def test_both_sets_of_names(config, original_names, tmp_path):
    expected = logits_of(write(tmp_path, config, save_original_format=original_names))
    assert_agrees(models.load(tmp_path, dtype=jnp.float32), expected)


def test_transformers_loads_a_saved_model(tmp_path):
    write(tmp_path / "plain", CONFIGS["qwen3"])
    (model := models.load(tmp_path / "plain", format="mxfp4", dtype=jnp.float32)).save(tmp_path / "packed")
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", quantization_config=unpacked)
    assert_agrees(model, logits_of(loaded.float()))


@pytest.mark.parametrize("config", [*map(CONFIGS.get, ("llama", "qwen3_moe", "gpt_oss", "deepseek_v3")), GEMMA3])
def test_peft_loads_our_adapters(config, tmp_path):
    base = write(tmp_path / "base", config)
    model, before = models.load(tmp_path / "base", dtype=jnp.float32), logits_of(base)
    tiny_models.with_random_adapters(model, alpha=6)
    model.save_lora(tmp_path / "adapter")
    expected = logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert np.abs(expected - before).max() > 0.1
    assert_agrees(model, expected)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": ["q_proj", "v_proj", "up_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"1\.mlp\..*": 1},
        },
        {"target_modules": "all-linear", "use_rslora": True, "layers_to_transform": None},
    ],
    ids=["patterns", "rslora"],
)
def test_we_load_and_merge_pefts_adapters(options, tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    adapted = peft.get_peft_model(write(tmp_path / "base", CONFIGS["llama"]), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model, expected = models.load(tmp_path / "base", dtype=jnp.float32), logits_of(adapted)
    model.load_lora(tmp_path / "adapter")
    assert_agrees(model, expected)

    model.save_lora(tmp_path / "again")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_agrees(model, logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "again")))
    model.merge_lora()
    model.save(tmp_path / "merged")
    assert_agrees(model, expected)
    assert_agrees(model, logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")))


@pytest.mark.parametrize("make", [tiny_models.byte_tokenizer, tiny_models.sentencepiece_tokenizer])
def test_a_chat_has_transformers_tokens(make, tmp_path):
    template = "{{ bos_token }}{% if tools %}\n  {{ tools | tojson }}\n  {% endif %}\n" + tiny_models.CHATML
    tiny_models.add_tokenizer(tiny_models.write(tmp_path, "llama"), make(), template)
    messages = [{"role": "user", "content": " if a < b: the [é] <b>"}, {"role": "assistant", "content": "<ok>\n"}]
    tools = [{"name": "<add>", "description": "é < 1"}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert models.load(tmp_path).encode(messages, tools=tools) == expected
