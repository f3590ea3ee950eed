"""Checks the NVIDIA kernels' decoders for the integer formats, in every mainloop that has them."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import registry
from jax_blockscale.backends.cuda.sm80.matmul import candidates as sm80_candidates
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats as Sm80Formats
from jax_blockscale.backends.cuda.sm90.matmul import candidates as sm90_candidates
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats as Sm90Formats
from jax_blockscale.formats import Format
from support.gpu import kernel_variants
from support.marks import NEEDS, on
from support.operands import abstract, normal
from support.oracles import oracle

BACKENDS = "sm90", "sm80"
SIZES = np.array([70, 1, 0, 17, 131, 40], np.int32)


class Case(NamedTuple):
    """A `Case` has what chooses a decoder."""

    format: str
    scale_dtype: str
    x_dtype: str

    def __str__(self):
        return "-".join(self)

    def weight(self, rng, backend, *shape):
        return jbs.prepare(
            oracle.random_quantized(rng, self.format, shape, -2, jnp.dtype(self.scale_dtype)), target=backend
        )

    def configs(self, backend, kind):
        """Returns a config of each tile shape of a "dense", "ragged" or "dgrad" matmul. Every other one splits K."""
        is_split = self.x_dtype == "float32" or (kind, *self[1:]) == ("dgrad", "bfloat16", "float16")
        terms, gpu = 1 + is_split, registry.BACKENDS[backend].gpu
        fields = {"terms": terms, "w_terms": terms, "is_dgrad": kind == "dgrad"}
        fields |= {"is_float16": self.x_dtype == "float16" and not is_split}
        fields |= {"has_float16_scales": self.scale_dtype == "float16"}
        if backend == "sm80":
            shapes = sm80_candidates.shapes(Sm80Formats(Format(self.format), **fields), gpu, kind == "ragged")
            return kernel_variants.rotating_splits(shapes)
        formats = Sm90Formats(Format(self.format), **fields)
        shapes = (sm90_candidates.ragged_shapes if kind == "ragged" else sm90_candidates.shapes)(formats)
        split = (
            next(sm90_candidates.ragged_schedules(shape, [shape.split_k]))  # it is persistent where it can be
            for shape in kernel_variants.rotating_splits(shapes)
        )
        return list(filter(None, (sm90_candidates.with_stages(each, formats, gpu.shared_bytes) for each in split)))


# These have every type of code, of block, and of scale under each type of activations.
CASES = [
    Case("uint4_g128", "bfloat16", "bfloat16"),
    Case("uint4_g32", "float16", "bfloat16"),
    Case("uint4_g64", "float16", "float16"),
    Case("uint4_g32", "bfloat16", "float16"),
    Case("uint4_g32", "float16", "float32"),
    Case("int4_g32", "float16", "float16"),
    Case("int4_g64", "bfloat16", "float32"),
    Case("int4_g128", "float16", "bfloat16"),
    Case("int4_g128", "bfloat16", "float16"),
    Case("int8_g32", "bfloat16", "bfloat16"),
    Case("int8_g32", "float16", "float16"),
    Case("int8_g32", "float16", "float32"),
    Case("int8_g32", "float16", "bfloat16"),
    Case("int4_g32", "bfloat16", "bfloat16"),
    Case("int4_g128", "bfloat16", "bfloat16"),
]
# The first is the commonest, and the others need the most registers.
DEMANDING = [CASES[index] for index in (0, 1, 3, 4, 11)]


RUNS = {
    "dense": kernel_variants.forced,
    "ragged": functools.partial(kernel_variants.forced_ragged, sizes=SIZES),
    "dgrad": kernel_variants.forced_dgrad,
}


@pytest.mark.parametrize("backend", [*map(on, BACKENDS)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_weight_is_rounded_once(rng, backend, case):
    """The identity shows each decoded weight. The scales span their type's range, float16's subnormals too."""
    codes = oracle.random_quantized(rng, case.format, (256, 256)).to_packed()
    shape, span = codes.scales.shape, 21 if case.x_dtype == "float16" else 60
    exponents = rng.uniform(-26, 8, shape)
    if case.scale_dtype == "bfloat16":
        exponents = rng.uniform(-span, 0, shape) + rng.uniform(-30, 90, (256, 1))
    scales = (rng.choice([-1, 1], shape) * 2**exponents).astype(jnp.dtype(case.scale_dtype))
    q = jbs.prepare(jbs.from_packed(codes.data, scales, case.format, zero_points=codes.zero_points), target=backend)
    exact, identity = oracle.values(q), jnp.eye(256, dtype=case.x_dtype)
    rounding = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-16}[case.x_dtype]
    if case == ("int8_g32", "float16", "bfloat16"):  # a code times the scale's last bits is rounded first
        rounding += 2.0**-15

    multiply = functools.partial(jbs.matmul, w=q.T, out_dtype=jnp.float32, implementation=backend)
    np.testing.assert_allclose(multiply(identity).T, exact, rtol=rounding)
    np.testing.assert_allclose(multiply(identity[37:40]).T, exact[:, 37:40], rtol=rounding)
    np.testing.assert_allclose(multiply(identity[99:100]).T, exact[:, 99:100], rtol=rounding)
    np.testing.assert_allclose(
        kernel_variants.forced_dgrad(None, identity, q, jnp.float32, backend), exact, rtol=rounding
    )
    np.testing.assert_allclose(multiply(identity, precision="highest").T, exact, rtol=2.0**-16)


@pytest.mark.parametrize("backend", [*map(on, BACKENDS)])
@pytest.mark.parametrize("kind", ["dense", "ragged", "dgrad"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_tile_shape(rng, backend, kind, case):
    """Each axis ends inside a tile, and K wraps every pipeline. The cases share out the shapes."""
    x, experts = normal(rng, SIZES.sum() + 5, 2200, dtype=jnp.dtype(case.x_dtype)), (len(SIZES),) * (kind == "ragged")
    w = case.weight(rng, backend, 328, 2200).mT if kind == "dgrad" else case.weight(rng, backend, *experts, 2200, 328)
    expected = oracle.RaggedProduct(x, w, SIZES) if experts else oracle.Product(x, w)
    for config in case.configs(backend, kind)[CASES.index(case) % 5 :: 5]:
        expected.assert_is(
            RUNS[kind](config, x, w, out_dtype=jnp.bfloat16 if getattr(config, "tma_store", False) else jnp.float32),
            config,
        )


@pytest.mark.parametrize("case", [pytest.param(case, marks=NEEDS["sm90"], id=str(case)) for case in DEMANDING])
def test_pairs_of_ctas_share_a_weight(rng, case):
    """Each CTA takes several tiles, whose residuals pass through the pipeline too."""
    x, w = normal(rng, 1000, 1100, dtype=jnp.dtype(case.x_dtype)), case.weight(rng, "sm90", 1100, 8392)
    residual = normal(rng, 1000, 8392)
    config = dataclasses.replace(case.configs("sm90", "dense")[-1], split_k=1, persistent=True, tma_store=True)
    y = kernel_variants.forced(dataclasses.replace(config, cluster_blocks=2), x, w, None, lambda y: y + residual)
    oracle.Product(x, w, residual).assert_is(y)


@pytest.mark.parametrize("backend", [*map(on, BACKENDS)])
def test_experts_that_each_have_an_order(rng, backend):
    x, stored = normal(rng, SIZES.sum(), 200), oracle.random_quantized(rng, "uint4_g32", (len(SIZES), 70, 200))
    orders, (data, scales, zero_points) = np.argsort(rng.random((len(SIZES), 200))), stored.to_packed()
    w = jbs.from_packed(data, scales, stored.format, zero_points=zero_points, order=orders, length=200)
    y = jbs.ragged_dot(x, jbs.prepare(w, target=backend).mT, SIZES, out_dtype=jnp.float32, implementation=backend)
    oracle.RaggedProduct(np.take_along_axis(np.asarray(x), orders.repeat(SIZES, 0), 1), stored.mT, SIZES).assert_is(y)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[index] for index in (0, 1, 9)], ids=str)
def test_a_gpu_repacks_and_takes_rows_exactly(rng, case):
    q = oracle.random_quantized(rng, case.format, (130, 330), scale_dtype=jnp.dtype(case.scale_dtype))
    prepared, rows = jbs.prepare(q), np.array([129, 0, 65])
    oracle.assert_same_bytes(jbs.unprepare(prepared), q)
    np.testing.assert_array_equal(jbs.dequantize(prepared, jnp.float32), oracle.values(q))
    np.testing.assert_array_equal(jbs.take(prepared, rows), oracle.values(q)[rows].astype(jnp.bfloat16))


@pytest.mark.parametrize("rule", ["rceil", "mse"])
@pytest.mark.parametrize("case", [CASES[index] for index in (0, 2, 6, 10)], ids=str)
@pytest.mark.gpu
def test_a_gpu_quantizes_to_the_bytes_that_a_cpu_does(rng, case, rule):
    x = (rng.standard_normal((512, 1000)) * 2.0 ** rng.integers(-24, 12, (512, 1))).astype(jnp.dtype(case.x_dtype))
    on_gpu, on_cpu = (
        jbs.quantize(jax.device_put(x, jax.devices(each)[0]), case.format, scale_rule=rule) for each in ("gpu", "cpu")
    )
    oracle.assert_same_bytes(on_gpu, on_cpu)


def kernels():
    """Returns a sample of the kernels, or with JBS_TEST_EVERY_KERNEL=1 all those of the demanding cases."""
    kinds = list(itertools.product(BACKENDS, ("dense", "ragged", "dgrad")))
    if kernel_variants.EVERY_KERNEL:
        every = itertools.product(kinds, DEMANDING)
        return [
            (backend, kind, case, config) for (backend, kind), case in every for config in case.configs(backend, kind)
        ]
    cases = [CASES[index] for index in (4, 1, 3, 11, 5, 0)]
    return [
        (*own, case, case.configs(*own)[0 if "ragged" in own else -1]) for own, case in zip(kinds, cases, strict=True)
    ]


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("backend", "kind", "case", "config"),
    [pytest.param(*each, id=f"{'-'.join(map(str, each[:3]))}-{kernel_variants.name(each[3])}") for each in kernels()],
)
def test_no_spills(backend, kind, case, config):
    experts = (len(SIZES),) * (kind == "ragged")
    packed = abstract(
        *experts, 4096, 4096, dtype=jnp.dtype(case.scale_dtype), format=case.format, axis=-1 if kind == "dgrad" else -2
    )
    x, w = (
        abstract(16, 4096, dtype=jnp.dtype(case.x_dtype)),
        jax.eval_shape(functools.partial(jbs.prepare, target=backend), packed),
    )
    run = functools.partial(RUNS[kind], config, out_dtype=jnp.bfloat16)
    assert kernel_variants.build(backend, run, x, w)[1] == 0
