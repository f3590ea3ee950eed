"""Checks that every matmul, and attention, follow `precision` and `jax.default_matmul_precision`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.precision import Precision
from support.operands import host_normal, normal, random_weight
from support.oracles import attention_oracle, oracle
from support.oracles.attention_oracle import Attention, qkv

FAST = lax.DotAlgorithmPreset.BF16_BF16_F32


def test_precision_takes_what_jax_takes():
    for precision, expected in [
        ("bfloat16", Precision.DEFAULT),
        (lax.Precision.HIGH, Precision.DEFAULT),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, Precision.DEFAULT),
        ("float32", Precision.HIGHEST),
        ((lax.Precision.DEFAULT, lax.Precision.HIGHEST), Precision.HIGHEST),
        (lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32, 3, 3, 6), Precision.HIGHEST),
        (lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), Precision.BFLOAT16),
        ("BF16_BF16_F32", Precision.BFLOAT16),
    ]:
        assert Precision.of(precision) is expected
    for preset in set(lax.DotAlgorithmPreset) - {lax.DotAlgorithmPreset.F64_F64_F64}:
        assert Precision.of(preset) is Precision.of(preset.name)
    with pytest.raises(ValueError, match="up to 32 bits"):
        Precision.of(lax.DotAlgorithmPreset.F64_F64_F64)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_matmuls_round_activations_only_when_asked(rng, implementation, dtype):
    x, w = normal(rng, 9, 128, dtype=dtype), random_weight(rng, "mxfp4", 2, 128, 40)
    options = {"out_dtype": jnp.float32, "implementation": implementation}

    @functools.partial(jax.jit, static_argnames="precision")
    def matmuls(x, precision=None):
        ragged = jbs.ragged_dot(x, w, jnp.array([0, 9]), precision=precision, **options)
        return jbs.matmul(x, w[1], precision=precision, **options), ragged

    with jax.default_matmul_precision(FAST.name):
        by_default, overridden = matmuls(x), matmuls(x, "default")
    for results, values in (
        (matmuls(x) + overridden, x),
        (matmuls(x, FAST) + by_default, np.asarray(x).astype(jnp.bfloat16)),
    ):
        for result in results:
            oracle.assert_product(result, values, w[1])


def test_gradients_follow_the_precision_of_their_matmul(rng):
    x, w, cotangent = (normal(rng, *shape, dtype=jnp.float32) for shape in ((8, 32), (32, 16), (8, 16)))
    for precision, dtype in (None, np.float32), (FAST, jnp.bfloat16):
        dx, dw = jax.vjp(functools.partial(jbs.matmul, precision=precision), x, w)[1](cotangent)
        rounded_x, rounded_w, rounded_cotangent = (np.asarray(each).astype(dtype) for each in (x, w, cotangent))
        oracle.assert_product(dx, rounded_cotangent, rounded_w.T)
        oracle.assert_product(dw, rounded_x.T, rounded_cotangent)


def every_matmul(x, w, kernel):
    ids, one = jnp.zeros((16, 1), int), jnp.ones((1, 16, 4), jnp.float8_e8m0fnu)
    codes = x[None].astype(jnp.float8_e4m3fn)
    return (
        jbs.matmul(x, w[0], input_format="mxfp8"),
        jbs.ragged_dot(x, w, [16], input_format="mxfp8"),
        jbs.moe(x, w, jbs.quantize(kernel[None, :64], "mxfp4", axis=1), ids, ids + 1.0, input_format="mxfp8"),
        jbs.scaled_matmul(codes, codes, one, one),
        jbs.make_dot_general("mxfp8")(x, kernel, (((1,), (0,)), ((), ()))),
    )


@pytest.mark.nvrtc
@pytest.mark.parametrize(("setting", "cores"), [(None, "fp8"), ("highest", "bf16")])
def test_every_matmul_follows_the_default_precision(monkeypatch, setting, cores):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    x, kernel = jnp.ones((16, 128), jnp.bfloat16), jnp.ones((128, 128), jnp.bfloat16)
    with jax.default_matmul_precision(setting):
        w = jbs.prepare(jbs.quantize(kernel[None], "mxfp4", axis=1), input_format="mxfp8", target="sm90")
        reports = jbs.explain(every_matmul, x, w, kernel, target="sm90")
    assert next(report for report in reports if report.op == "matmul").config["prepared"]
    assert [report.config["tensor_cores"] for report in reports if "tensor_cores" in report.config] == [cores] * 6


@pytest.mark.nvrtc
@pytest.mark.parametrize(("setting", "terms"), [(FAST.name, 1), (None, 2), ("highest", 3)])
def test_attention_follows_the_default_precision(monkeypatch, setting, terms):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    x, cache = jnp.ones((1, 4, 1, 64)), jbs.KVCache.create(1, 8, 1, 64, "nvfp4")
    with jax.default_matmul_precision(setting):
        reports = jbs.explain(lambda: (jbs.dot_product_attention(x, x, x), cache.attend(x)), target="sm90")
    assert [report.config["terms"] for report in reports] == [terms] * 2


@pytest.mark.gfx950_sample
@pytest.mark.parametrize("queries", [2, 130])
@pytest.mark.parametrize(("precision", "bound"), [(None, 1e-3), ("highest", 2e-5)])
def test_float32_keys_that_share_an_offset(rng, implementation, queries, precision, bound):
    """Rounding such keys to bfloat16 would give a relative error of 5e-2, and XLA's default gives 6e-3."""
    query, key, value = qkv(rng, 1, queries, 128, 2, 2, 64, jnp.float32)
    key = np.asarray(key) + 30 * host_normal(rng, 1, 1, 2, 64)
    out = jbs.dot_product_attention(query, key, value, precision=precision, implementation=implementation)
    assert Attention.of(query, key, value).relative_error(out) < bound


@pytest.mark.parametrize("queries", [2, 130])
def test_attention_on_operands_of_different_types(rng, implementation, queries):
    query, key, value = qkv(rng, 1, queries, 200, 2, 1, 64, jnp.float32)
    operands = query, np.asarray(key).astype(jnp.float16), np.asarray(value).astype(jnp.bfloat16)
    for precision, bound in (None, attention_oracle.TWO_TERMS), (FAST, attention_oracle.BFLOAT16):
        out = jbs.dot_product_attention(*operands, precision=precision, implementation=implementation)
        Attention.of(*operands).check(out, bound)
