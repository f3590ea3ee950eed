"""Tests the operations on weights in the integer formats, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from support.operands import abstract, abstract_weight, normal
from support.oracles import oracle

SIZES = np.array([9, 0, 20], np.int32)


def weight(rng, format, *shape):
    return oracle.random_quantized(rng, format, shape, -2, jnp.float16)


@pytest.mark.parametrize(
    ("format", "dtype"), [("uint4_g128", jnp.bfloat16), ("int4_g32", jnp.float16), ("int8_g32", jnp.float32)]
)
def test_a_matmul_and_its_gradient(rng, implementation, format, dtype):
    x, w, cotangent = normal(rng, 19, 200, dtype=dtype), weight(rng, format, 200, 70), normal(rng, 19, 70, dtype=dtype)
    y, pull_back = jax.vjp(lambda x: jbs.matmul(x, w, implementation=implementation), x)
    oracle.assert_product(y, x, w)
    oracle.assert_product(pull_back(cotangent)[0], cotangent, w.T)


def test_a_ragged_dot_and_its_gradient(rng, implementation):
    x, w, cotangent = normal(rng, 31, 200), weight(rng, "uint4_g64", 3, 200, 70), normal(rng, 31, 70)
    y, pull_back = jax.vjp(lambda x: jbs.ragged_dot(x, w, SIZES, implementation=implementation), x)
    oracle.RaggedProduct(x, w, SIZES).assert_is(y)
    oracle.RaggedProduct(cotangent, w.mT, SIZES).assert_is(pull_back(cotangent)[0])


def test_the_highest_precision_rounds_no_weight(rng, implementation):
    x, w = normal(rng, 19, 200), weight(rng, "uint4_g32", 200, 70)
    y = jbs.matmul(x, w, precision="highest", out_dtype=jnp.float32, implementation=implementation)
    oracle.assert_product(y, x, oracle.values(w))


def test_either_operand_may_be_the_integers_and_the_other_quantized(rng, implementation):
    x, w = normal(rng, 19, 200), weight(rng, "uint4_g32", 200, 70)
    multiply = functools.partial(jbs.matmul, out_dtype=jnp.float32, implementation=implementation)
    for left, right in (w.T, x.T), (jbs.quantize(x, "mxfp8"), w), (w.T, jbs.quantize(x, "mxfp8").T):
        oracle.assert_product(multiply(left, right), left, right)


def test_a_scale_that_is_not_finite_spoils_only_its_column_and_its_block_of_the_gradient(rng, implementation):
    data, scales, zero_points = oracle.random_quantized(rng, "uint4_g32", (70, 200)).to_packed()
    scales = scales.at[3, 6].set(jnp.nan).at[64, 0].set(jnp.inf)
    w = jbs.from_packed(data, scales, "uint4_g32", zero_points=zero_points, length=200).T
    y = np.asarray(jbs.matmul(normal(rng, 19, 200), w, out_dtype=jnp.float32, implementation=implementation))
    np.testing.assert_array_equal(~np.isfinite(y), np.isin(np.arange(70), [3, 64])[None].repeat(19, 0))
    cotangent, is_spoilt = normal(rng, 19, 70), np.isin(np.arange(200) // 32, [0, 6])
    (dx,) = jax.vjp(lambda x: jbs.matmul(x, w, implementation=implementation), normal(rng, 19, 200))[1](cotangent)
    assert not np.isfinite(dx[:, is_spoilt]).any()
    finite = jbs.from_packed(data[:, 16:96], scales[:, 1:6], "uint4_g32", zero_points=zero_points[:, 1:6])
    oracle.assert_product(dx[:, ~is_spoilt], cotangent, finite)


def test_a_mixture_of_experts(rng, implementation):
    x, gate_up, down = (
        normal(rng, 9, 96, dtype=jnp.float32),
        weight(rng, "uint4_g32", 3, 96, 128),
        weight(rng, "int4_g64", 3, 64, 96),
    )
    ids, weights = rng.integers(0, 3, (9, 2), np.int32), rng.random((9, 2), np.float32)
    hidden = np.einsum("tk,tekn->ten", oracle.values(x), oracle.values(gate_up)[ids])
    hidden = hidden[..., ::2] / (1 + np.exp(-hidden[..., ::2])) * hidden[..., 1::2]
    expected = np.einsum("te,tek,tekn->tn", weights, hidden, oracle.values(down)[ids])
    y = jbs.moe(x, gate_up, down, ids, weights, implementation=implementation)
    np.testing.assert_allclose(y, expected, atol=2.0**-12 * abs(expected).max())


def test_a_weight_that_is_sharded_both_ways(rng, on_cpu):
    mesh = jax.make_mesh((2, 2), ("k", "n"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    x, w = normal(rng, 5, 192), weight(rng, "uint4_g32", 192, 70)
    sharded = jbs.prepare(jbs.device_put(w, NamedSharding(mesh, P("k", "n"))))
    assert all(leaf.addressable_shards[0].data.size < leaf.size for leaf in jax.tree.leaves(sharded))
    oracle.assert_product(jbs.matmul(x, sharded, out_dtype=jnp.float32), x, w)
    oracle.assert_same_bytes(jbs.unprepare(sharded), w)


def test_an_exported_program_takes_float16_scales_and_an_order(rng):
    x, stored, order = normal(rng, 5, 64), weight(rng, "uint4_g32", 64, 8), rng.permutation(64).astype(np.int32)
    data, scales, zero_points = stored.to_packed()
    w = jbs.from_packed(data, scales, stored.format, zero_points=zero_points, order=order).T
    exported = jax.export.export(jax.jit(jbs.matmul), disabled_checks=jbs.export_checks())(x, w)
    oracle.assert_product(jax.export.deserialize(exported.serialize()).call(x, w), x[:, order], stored)


@pytest.mark.nvrtc
def test_explain_says_who_runs_it(monkeypatch):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    x, w = abstract(16, 256), abstract_weight("uint4_g128", 256, 64)
    assert jbs.explain(jbs.matmul, x, w, target="sm100")[-1].config["borrowed_from"] == "sm80"
    (report,) = jbs.explain(jbs.dequantize, w, target="sm90")
    assert (report.implementation, report.config["reason"]) == ("reference", "XLA converts the integer formats")


@pytest.mark.gfx950
def test_amd_hands_over_to_the_reference():
    (report,) = jbs.explain(jbs.matmul, abstract(16, 256), abstract_weight("int4_g32", 256, 64), target="gfx950")
    assert report.implementation == "reference"
    assert "integer" in report.config["reason"]
