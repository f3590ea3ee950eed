"""Tests that `concatenate`, `stack` and `interleave` keep every value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.oracles import oracle

# Joining only moves bytes, so these formats add little to the others.
SLOW_FORMATS = ["mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8"]
every_format = pytest.mark.parametrize("format", marked(oracle.FORMATS, slow=SLOW_FORMATS))
either_axis = pytest.mark.parametrize("blocked", [-1, -2])


def assert_values(q, expected):
    np.testing.assert_array_equal(oracle.values(q), expected, strict=True)


@every_format
@either_axis
def test_concatenate_along_unblocked_axes(rng, format, blocked):
    for axis in (0, -3 - blocked):
        shapes = [[2, 40, 40] for _ in range(3)]
        for shape, size in zip(shapes, (3, 0, 5), strict=True):
            shape[axis] = size
        qs = [oracle.random_quantized(rng, format, tuple(shape), blocked) for shape in shapes]
        assert_values(jbs.concatenate(qs, axis), np.concatenate([oracle.values(q) for q in qs], axis))


@every_format
@either_axis
def test_concatenate_along_the_blocked_axis(rng, format, blocked):
    qs = [oracle.random_quantized(rng, format, (3, length)) for length in (128, 256, 21)]
    _, scales, tensor_scale = qs[0].to_packed()
    for i, q in enumerate(qs):
        own = scales if format == "fp8_row" else q.to_packed().scales
        q = jbs.from_packed(q.to_packed().data, own, format, tensor_scale=tensor_scale, length=q.shape[-1])
        qs[i] = q if blocked == -1 else q.T
    assert_values(jbs.concatenate(qs, blocked), np.concatenate([oracle.values(q) for q in qs], blocked))


@every_format
@either_axis
def test_stack_and_interleave(rng, format, blocked):
    a, b = (oracle.random_quantized(rng, format, (2, 130, 70), blocked) for _ in range(2))
    assert_values(jbs.stack([a, b]), np.stack([oracle.values(a), oracle.values(b)]))
    interleaved = np.moveaxis(oracle.values(jbs.interleave(a, b)), -3 - blocked, 0)
    assert_values(a, np.moveaxis(interleaved[0::2], 0, -3 - blocked))
    assert_values(b, np.moveaxis(interleaved[1::2], 0, -3 - blocked))


@pytest.mark.parametrize("join", [jbs.stack, jbs.concatenate, lambda qs: jbs.interleave(*qs)])
def test_prepared_only_if_all_are_and_under_transformations(rng, join):
    a, b = (oracle.random_quantized(rng, "nvfp4", (3, 5, 40)) for _ in range(2))
    for qs, is_prepared in (([jbs.prepare(a), jbs.prepare(b)], True), ([jbs.prepare(a), b], False)):
        assert ("prepared" in repr(join(qs))) == is_prepared
        oracle.assert_same_bytes(jax.jit(join)(qs), join([a, b]))
    oracle.assert_same_bytes(jax.vmap(join)([a, b])[1], join([a[1], b[1]]))


def test_block_fp8_keeps_its_format_only_where_blocks_stay_whole(rng):
    whole, short = (oracle.random_quantized(rng, "fp8_128x128", (rows, 130)) for rows in (256, 100))
    for qs, format in (
        ([whole, short], "fp8_128x128"),
        ([short, whole], "fp8_1x128"),
        ([whole[1:], whole], "fp8_1x128"),
    ):
        assert jbs.concatenate(qs).format == format
        assert_values(jbs.concatenate(qs), np.concatenate([oracle.values(q) for q in qs]))
    assert jbs.interleave(whole, whole).format == "fp8_1x128"


def test_interleaved_halves_keep_their_tensor_scales(implementation):
    gate, up = (jbs.quantize(jnp.full((64, 1), s), "nvfp4", axis=0, tensor_scale=s / 6) for s in (1.0, 2.0))
    result = jbs.matmul(jnp.ones((1, 64), jnp.bfloat16), jbs.interleave(gate, up), implementation=implementation)
    assert result.tolist() == [[64, 128]]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_rows_with_two_scales_are_never_merged_unseen(rng, format):
    qs = [oracle.random_quantized(rng, format, (2, 32)) for _ in range(2)]
    with pytest.raises(ValueError, match=r"the same (tensor_)?scale"):
        jbs.concatenate(qs, -1)
    assert np.isnan(oracle.values(jax.jit(lambda qs: jbs.concatenate(qs, -1))(qs))).all()
