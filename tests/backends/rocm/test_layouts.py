"""Runs the kernels' MFMAs on the simulator, with their registers filled as Triton would fill them.

Triton has no FP6. For that, Composable Kernel's test of these instructions has each lane hold 32 neighbours, as in FP4.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale.backends import registry
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from support.oracles import oracle
from support.paths import FIXTURES

pytestmark = pytest.mark.gfx950

TRITON = {(each["format"], each["size"]): each for each in json.loads((FIXTURES / "gfx950_layouts.json").read_text())}
VALUES = {
    **{"e4m3": oracle.E4M3, "e5m2": oracle.E5M2, "e2m1": oracle.E2M1},
    **{"e2m3": oracle.minifloat(2, 3), "e3m2": oracle.minifloat(3, 2)},
}
PLAIN_TYPES = {"bf16": "bfloat16", "fp16": "float16", "i8": "int8"}


def in_registers(matrix, layout):
    """Returns `matrix` as the lanes hold it under `layout`: `[lanes, items]`."""

    def offsets(bases):
        bits = np.arange(2 ** len(bases))[:, None] >> np.arange(len(bases)) & 1
        return bits @ np.array(bases, int).reshape(-1, 2)

    return matrix[*np.moveaxis(offsets(layout["lane"])[:, None] + offsets(layout["item"]), -1, 0)]


def run(size, call, *registers):
    """Returns each lane's accumulators, and the row and column that the kernels take each to be in."""
    parameters, count = Parameters(), size * size // 64
    arrays = [np.ascontiguousarray(each).view(np.int32) for each in registers]
    loads = [f"((const Registers<int, {x.shape[1]}>*){parameters.operand(x)})[lane()]" for x in arrays]
    parameters.result(jax.ShapeDtypeStruct((64, count, 3), jnp.float32))
    parameters.integer(0)
    body = f"""using M = Mfma<{size}>;
  const auto acc = M::{call.format(*loads)};
  for (int i = 0; i < M::kAccumulators; ++i) {{
    float* out = result0 + (lane() * M::kAccumulators + i) * 3;
    out[0] = acc[i], out[1] = M::a_row(i), out[2] = M::row();
  }}"""
    kernel = Kernel("jbs_test", ["common/util/vector.cuh"], body, 1, 64, parameters, "using namespace gfx950;")
    return np.moveaxis(np.asarray(registry.BACKENDS["gfx950"].launch(kernel)[0]), -1, 0)


def assert_accumulators(found, product, layout):
    np.testing.assert_allclose(found[0], in_registers(product, layout["sums"]), rtol=2**-23)
    for got, wanted in zip(found[1:], np.indices(product.shape), strict=True):
        np.testing.assert_array_equal(got, in_registers(wanted, layout["sums"]))


def scaled_operand(rng, side, format, size):
    """Returns a random operand's values as `[size, K]`, the registers of its codes, and those of its scales."""
    values, layout = VALUES[format], TRITON.get((format, size), TRITON["e2m1", size])
    codes = rng.choice(np.flatnonzero(np.isfinite(values)), (size, layout["depth"])).astype(np.uint8)
    scales = rng.integers(120, 135, (size, layout["depth"] // 32), np.int32)
    bits = int(np.log2(len(values)))
    items = codes if bits == 8 else codes.view(np.uint16)  # Triton's are pairs
    held = in_registers(items if side == "a" else items.T, layout[side])
    stream = oracle.pack(np.ascontiguousarray(held).view(np.uint8), bits)
    registers = np.pad(stream, ((0, 0), (0, 32 - stream.shape[1])))
    return (
        values[codes] * oracle.E8M0[scales].repeat(32, axis=1),
        registers,
        in_registers(scales, layout[f"{side}_scales"]),
    )


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(("a_format", "b_format"), [("e4m3", "e2m1"), ("e2m1", "e5m2"), ("e2m3", "e3m2")])
def test_scaled(rng, a_format, b_format, size):
    (a, *a_registers), (b, *b_registers) = (
        scaled_operand(rng, "a", a_format, size),
        scaled_operand(rng, "b", b_format, size),
    )
    fields = (
        f"CodeFormat({TRITON[f, size]['cbsz']})" if (f, size) in TRITON else f"k{f.upper()}"
        for f in (a_format, b_format)
    )
    call = f"multiply_scaled<{', '.join(fields)}, 0>({{0}}, {{1}}[0], {{2}}, {{3}}[0], M::Accumulators{{{{}}}})"
    assert_accumulators(run(size, call, *a_registers, *b_registers), a @ b.T, TRITON["e2m1", size])


@pytest.mark.parametrize(("format", "size"), [key for key in TRITON if key[0] in PLAIN_TYPES])
def test_plain(rng, format, size):
    layout, dtype = TRITON[format, size], PLAIN_TYPES[format]
    a, b = rng.integers(-99, 99, (size, layout["depth"])), rng.integers(-99, 99, (layout["depth"], size))
    registers = in_registers(a, layout["a"]).astype(dtype), in_registers(b, layout["b"]).astype(dtype)
    assert_accumulators(run(size, f"multiply_{dtype}({{0}}, {{1}}, {{{{}}}})", *registers), a @ b, layout)
