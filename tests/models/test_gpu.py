"""Each family gives on a GPU what it gives in float32 on a CPU, where tests/interop compares it with transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale import models
from support import tiny_models
from support.tiny_models import CONFIGS

pytestmark = pytest.mark.gpu

TOKENS, PROMPTS = tiny_models.tokens(1, 64), tiny_models.prompts(70, 3)


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.mark.parametrize("family", CONFIGS)
def test_float32(family, tmp_path):
    with on_cpu():
        reference = models.load(tiny_models.write(tmp_path, family), format="nvfp4", dtype=jnp.float32)
        expected = reference(TOKENS)
    model = models.load(tmp_path, format="nvfp4", dtype=jnp.float32)
    np.testing.assert_allclose(model(TOKENS), expected, rtol=0, atol=1e-4)
    answers = model.generate(PROMPTS, max_tokens=9)
    with on_cpu():
        tiny_models.assert_is_greedy(reference, PROMPTS, answers)


@pytest.mark.parametrize(
    ("family", "cache_format"), [("gemma3_text", None), ("gpt_oss", "mxfp8"), ("deepseek_v3", None)]
)
def test_bfloat16_with_adapters(family, cache_format, tmp_path):
    options = {"format": "mxfp4", "cache_format": cache_format}
    with on_cpu():
        reference = models.load(tiny_models.write(tmp_path, family), dtype=jnp.float32, **options)
        expected = tiny_models.with_random_adapters(reference).perplexity(TOKENS)
    model = tiny_models.with_random_adapters(models.load(tmp_path, **options))
    assert model.perplexity(TOKENS) == pytest.approx(expected, rel=0.02)
    sampling = {"max_tokens": 9, "temperature": 1.0, "top_k": 40, "top_p": 0.9}
    assert model.generate(PROMPTS, **sampling) == model.generate(PROMPTS, **sampling)
