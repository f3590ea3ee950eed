"""On Hopper, the layers of a step of decoding are one custom call, with few kernels each."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.gpu.launch import Call
from support.operands import abstract

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 64,
}


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("family", "format", "cache_format", "batch", "first", "kernels"),
    [
        ({"model_type": "llama"}, "mxfp4", "nvfp4", 1, [], "matmul append decode matmul matmul matmul"),
        ({"model_type": "llama"}, "mxfp4", None, 64, ["prologue"], "matmul append decode matmul matmul matmul"),
        (
            {"model_type": "gpt_oss", "num_local_experts": 8},
            {"*.experts.*": "mxfp4"},
            "mxfp8",
            1,
            [],
            "matmul append decode matmul matmul dispatch ragged ragged combine",
        ),
    ],
    ids=["llama", "llama in a batch", "gpt_oss"],
)
def test_one_token(monkeypatch, family, format, cache_format, batch, first, kernels):
    calls, emit = [], Call.emit
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    monkeypatch.setattr(jbs, "prepare", functools.partial(jbs.prepare, target="sm90"))

    def make():
        decoder = models.from_config(SIZES | family, format=format, scale_rule="rceil").decoder
        return decoder, decoder.empty_caches(batch, 2048, 1, cache_format)

    step = jax.jit(jbs.overlap(lambda decoder, caches, tokens: decoder.hidden(tokens, caches)))
    traced = step.trace(*jax.eval_shape(make), abstract(batch, 1, dtype=jnp.int32))
    monkeypatch.setattr(Call, "emit", lambda call, *operands: calls.append(call) or emit(call, *operands))
    traced.lower(lowering_platforms=("cuda",))
    assert [launch.binary.name.split("_")[1] for launch in calls[-1].launches] == first + kernels.split() * 2
