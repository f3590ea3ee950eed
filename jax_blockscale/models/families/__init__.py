"""This package has a file for each family of models. Its `build` reads the family's config, and puts layers together.

A key that a config leaves out has the default that transformers gives it.
"""

from collections.abc import Callable

from jax_blockscale.models.decoder import Decoder
from jax_blockscale.models.families import deepseek_v3, gemma3, gpt_oss, llama, mistral, qwen, qwen3_moe
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

BY_MODEL_TYPE: dict[str, Callable[[Settings, Weights], Decoder]] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
    "qwen3_moe": qwen3_moe.build,
    "gemma3_text": gemma3.build,
    "gemma3": gemma3.build_from_multimodal,
    "gpt_oss": gpt_oss.build,
    "deepseek_v3": deepseek_v3.build,
}
