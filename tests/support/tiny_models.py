"""Holds a tiny config of each family of models, and writes checkpoints and tokenizers for them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from tokenizers import decoders, normalizers, pre_tokenizers, processors

import jax_blockscale as jbs
from jax_blockscale import models

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "eos_token_id": None,
}
_GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": _GQA,
    "mistral": _GQA | {"sliding_window": 5},
    "qwen2": _GQA
    | {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _GQA,
    "qwen3_moe": _GQA | _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True},
    "gemma3_text": _GQA | {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
    "gpt_oss": _GQA | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "deepseek_v3": SIZES
    | _EXPERTS
    | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    | {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    | {"moe_intermediate_size": 128, "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
}
CONFIGS = {family: {"model_type": family} | config for family, config in CONFIGS.items()}

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]


def model(family, dtype=jnp.float32, changes=None, **options):
    model = models.from_config(CONFIGS[family] | (changes or {}), dtype=dtype, **options)
    if model.decoder.head is None:  # or the logits would be in the hundreds, and each token would predict itself
        model.decoder.embedding.rows[...] *= model.decoder.width**-0.5
    return model


def write(folder, family, dtype=jnp.bfloat16, **changes):
    """Writes a plain checkpoint in which no gain is 1, and no value of a wider dtype is one of bfloat16's."""
    model(family, changes=changes).save(folder)
    rng = np.random.default_rng(0)
    tensors = {name: np.asarray(x, np.float32) for name, x in jbs.load(folder).items()}
    tensors = {name: x * rng.uniform(0.8, 1.2, x.shape) for name, x in tensors.items()}
    offset = "gemma" in family  # which adds 1 to its gains
    jbs.save(folder, {name: (x - (offset and "norm" in name)).astype(dtype) for name, x in tensors.items()})
    return folder


def edit(path, **changes):
    """Sets keys of a JSON file, which need not exist."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, SIZES["vocab_size"], shape)


def byte_tokenizer():
    """Returns a tokenizer like GPT-2's, with a token for each byte and a few merges."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ċ", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def sentencepiece_tokenizer():
    """Returns a tokenizer like Llama 2's, which begins a text with <s> and a space, and falls back to bytes."""
    merges = [("▁", letter) for letter in "abcdefgh"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefgh", *map("".join, merges)]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def add_tokenizer(folder, tokenizer=None, template=CHATML):
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    edit(
        folder / "tokenizer_config.json",
        chat_template=template,
        bos_token={"__type": "AddedToken", "content": "<s>"},
        eos_token="<|im_end|>",
    )
    return folder


def prompts(*lengths):
    return [tokens(length, seed=length).tolist() for length in lengths]


def assert_is_greedy(model, given, answers, tolerance=1e-4):
    """Checks that each new token is the likeliest by the logits of its sequence alone, which use no cache."""
    rows = [prompt + answer for prompt, answer in zip(given, answers, strict=True)]
    for row, prompt, answer in zip(rows, given, answers, strict=True):
        padded = np.pad(row, (0, max(map(len, rows)) - len(row)))
        logits = np.asarray(model(padded[None]))[0, len(prompt) - 1 : len(row) - 1]
        np.testing.assert_allclose(logits[np.arange(len(answer)), answer], logits.max(axis=1), rtol=0, atol=tolerance)


def with_random_adapters(model, **options):
    model.add_lora(4, **options)
    rng, adapters = np.random.default_rng(0), nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + 0.05 * rng.normal(size=x.shape).astype(x.dtype), adapters))
    return model
