"""Checks the dgrad kernels: that they compile without spills and are chosen, and on a GPU what they compute."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import backend as cuda_backend
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm80.matmul import candidates as sm80_candidates
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats as Sm80Formats
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.matmul import cost
from jax_blockscale.precision import Precision
from support.dgrad_weights import mixed_weight, nan_for_infinity
from support.gpu import kernel_variants
from support.gpu.cards import CARDS, RTX_3090
from support.gpu.kernel_variants import forced_dgrad, forced_ragged
from support.gpu.sm90_variants import DGRAD_PAIRS
from support.marks import NEEDS, on
from support.operands import abstract, abstract_weight, host_normal, normal, random_weight
from support.oracles import oracle

# The weight is [K, N], and both end inside a tile. N wraps every pipeline, and K leaves a scale group half empty.
K, N = 300, 1160
# These give every `tile_m`, groups of several tiles, and rows before and after the local groups.
SIZES = np.array([70, 1, 0, 8, 9, *range(31, 257, 16), 0, 0, 257, 600, 3, 90], np.int32)
ROWS, EXPERTS = int(SIZES.sum()) + 5, len(SIZES) - 2


on_gpus = pytest.mark.parametrize("backend", [on("sm90"), on("sm80")])


def configs(backend, pair, is_ragged, card=RTX_3090):
    """Returns a back end's configs for a pair, by the name of their tile shape. Each has up to two schedules."""
    if backend == "sm80":
        formats = Sm80Formats(pair.formats.format, terms=pair.formats.terms, is_dgrad=True)
        shapes = sm80_candidates.shapes(formats, card, is_ragged)
        return {kernel_variants.name(shape): [dataclasses.replace(shape, split_k=3), shape] for shape in shapes}
    schedules = pair.ragged_schedules if is_ragged else pair.schedules
    shapes = pair.ragged_shapes if is_ragged else filter(pair.schedules, pair.shapes)
    # The first of these splits K, where that fits. The second is persistent, where the shape can be.
    return {
        kernel_variants.name(shape): [max(schedules(shape), key=lambda config: config.split_k), schedules(shape)[-1]]
        for shape in shapes
    }


def cases(backend, is_ragged):
    """Returns pairs and tile shapes that have each of both, or with JBS_TEST_EVERY_KERNEL=1 all their combinations."""
    every = [(pair, shape) for pair in DGRAD_PAIRS for shape in configs(backend, pair, is_ragged)]
    if kernel_variants.EVERY_KERNEL:
        return every
    # Hopper's dense kernels have every pair. The others need only every decoder, and wider cotangents.
    if backend == "sm90" and not is_ragged:
        return kernel_variants.covering(every, set)
    formats = ("mxfp4", "nvfp4", "mxfp6_e2m3", "fp8_1x128")
    some = [case for case in every if case[0] == ("float32", "mxint8") or case[0] in (("bfloat16", f) for f in formats)]
    return kernel_variants.covering(some, set)


def kernels(is_ragged, marks):
    """Returns a mark that runs a test on both back ends' `cases`, each with its `marks(backend, index)`."""
    params = [
        pytest.param(backend, pair, shape, id=f"{backend}-{pair}-{shape}", marks=marks(backend, index))
        for backend in ("sm90", "sm80")
        for index, (pair, shape) in enumerate(cases(backend, is_ragged))
    ]
    return pytest.mark.parametrize(("backend", "pair", "shape"), params)


def assert_no_spills(monkeypatch, backend, pair, shape, is_ragged):
    w = abstract_weight(pair.format, *[4] * is_ragged, 4096, 4096, target=backend).mT
    arguments = abstract(16, 4096, dtype=pair.x_type), w, *[abstract(4, dtype=jnp.int32)] * is_ragged
    cards = CARDS if kernel_variants.EVERY_KERNEL else [RTX_3090]
    for card in cards if backend == "sm80" else [Sm90.nominal_gpu]:
        monkeypatch.setattr(cuda_backend, "local_gpu", lambda card=card: card)
        run = functools.partial(
            forced_ragged if is_ragged else forced_dgrad, configs(backend, pair, is_ragged, card)[shape][-1]
        )
        assert kernel_variants.build(backend, run, *arguments)[1] == 0, card


@pytest.mark.nvrtc
@kernels(False, lambda _, index: () if index in (0, 6) else pytest.mark.slow)
def test_no_spills(monkeypatch, backend, pair, shape):
    assert_no_spills(monkeypatch, backend, pair, shape, is_ragged=False)


def ragged_tier(backend, index):
    """Returns a ragged kernel's marks. Those of `sm80` compile slowly, and its dense ones have the same decoders."""
    if backend == "sm80":
        return pytest.mark.slow if index == 0 else pytest.mark.thorough
    return () if index == 0 else pytest.mark.slow


@pytest.mark.nvrtc
@kernels(True, ragged_tier)
def test_no_spills_in_ragged_kernels(monkeypatch, backend, pair, shape):
    assert_no_spills(monkeypatch, backend, pair, shape, is_ragged=True)


def test_every_size_has_a_kernel(rng):
    for pair in DGRAD_PAIRS:
        *mnk, experts = (2 ** rng.uniform(0, 15, 4)).astype(int).tolist()
        dense = kernel_variants.problem(*pair, *mnk, is_dgrad=True)
        for problem in (dense, kernel_variants.m_grouped(dense, experts)):
            config = cost.choose(problem, Sm90.nominal_gpu)
            assert config.shared_bytes(pair.formats.stage_bytes(config)) <= Sm90.nominal_gpu.shared_bytes


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("format", "dtype", "precision"),
    [("mxfp4", "float16", "highest"), ("fp8_row", "float32", "BF16_BF16_F32"), ("nvfp4", "float32", None)],
)
def test_explain_lists_the_kernel(monkeypatch, format, dtype, precision):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    gradient = jax.grad(lambda x, w: jbs.matmul(x, w, precision=precision).sum())
    x, w = abstract(16, 256, dtype=dtype), abstract_weight(format, 256, 128, target="sm90")
    _, dgrad = jbs.explain(gradient, x, w, target="sm90")
    assert (dgrad.implementation, dgrad.config["dgrad"], dgrad.config["prepared"]) == ("sm90", True, True)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("card", "m", "format", "implementation"),
    [
        (CARDS[0], 512, "mxfp4", "sm80"),
        (CARDS[0], 513, "mxfp4", "reference"),
        (CARDS[0], 4096, "nvfp4", "sm80"),
        (RTX_3090, 4096, "mxfp4", "sm80"),
    ],
)
def test_sm80_leaves_a_large_m_to_xla_on_fast_tensor_cores(monkeypatch, card, m, format, implementation):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    monkeypatch.setattr(cuda_backend, "local_gpu", lambda: card)
    gradient, w = jax.grad(lambda x, w: (x @ w).sum()), abstract_weight(format, 256, 128, target="sm80")
    assert jbs.explain(gradient, abstract(m, 256), w, target="sm80")[1].implementation == implementation


def transposed(w, backend):
    """Returns a weight as a dgrad takes it. The CPU prepares it, since a GPU would first compile kernels for that."""
    with jax.default_device(jax.devices("cpu")[0]):
        prepared = jbs.prepare(jax.device_put(w, jax.devices("cpu")[0]), target=backend)
    return jax.device_put(prepared.mT, jax.devices()[0])


@kernels(False, lambda backend, _: NEEDS[backend])
def test_every_tile_shape(rng, backend, pair, shape):
    every = configs(backend, pair, is_ragged=False)[shape]
    rows = every[0].block_m + 10
    cotangent, w = normal(rng, 2, rows, N, dtype=jnp.dtype(pair.x_type)), mixed_weight(rng, pair.format, 2, K, N)
    expected, w = oracle.Product(cotangent, nan_for_infinity(w).mT), transposed(w, backend)
    for config in dict.fromkeys(every):
        expected.assert_is(forced_dgrad(config, cotangent, w, out_dtype=jnp.float32), config)


@kernels(True, lambda backend, _: NEEDS[backend])
def test_every_ragged_tile_shape(rng, backend, pair, shape):
    cotangent, w = normal(rng, ROWS, N, dtype=jnp.dtype(pair.x_type)), mixed_weight(rng, pair.format, EXPERTS, K, N)
    expected = oracle.RaggedProduct(cotangent, nan_for_infinity(w).mT, SIZES, offset=1)
    for config in dict.fromkeys(configs(backend, pair, is_ragged=True)[shape]):
        expected.assert_is(forced_ragged(config, cotangent, transposed(w, backend), SIZES, offset=1), config)


def as_decoded(w, backend, precision=Precision.DEFAULT):
    """Returns each value of a weight as the kernel decodes it, by taking the identity as the cotangent."""
    identity = np.broadcast_to(np.eye(w.shape[-1], dtype=jnp.bfloat16), (*w.shape[:-2], w.shape[-1], w.shape[-1]))
    return oracle.values(
        forced_dgrad(None, jnp.asarray(identity), transposed(w, backend), jnp.float32, backend, precision)
    ).mT


@on_gpus
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_each_value_is_exact_or_has_two_terms(rng, backend, format):
    w = mixed_weight(rng, format, 4, K, 200)
    expected = nan_for_infinity(w) + 0 * nan_for_infinity(w).sum(-1, keepdims=True)  # the identity's zeros spread NaN
    # Two terms are within 2^-17 of a scale, and two more within 2^-16 of a code times those.
    tolerance = 0 if format in oracle.MX else 2.0**-17 + 2.0**-16
    np.testing.assert_allclose(as_decoded(w, backend), expected, rtol=tolerance, atol=0)


@on_gpus
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_a_precision_of_bfloat16_rounds_each_value_once(rng, backend, format):
    w = random_weight(rng, format, K, 200)
    decoded = as_decoded(w, backend, Precision.BFLOAT16)
    np.testing.assert_array_equal(decoded, decoded.astype(jnp.bfloat16).astype(np.float64))
    np.testing.assert_allclose(decoded, oracle.values(w), rtol=2.0**-8 + 2.0**-15, atol=0)


@on_gpus
def test_nvfp4_under_one_tensor_scale_is_not_rounded(rng, backend):
    sizes = np.array([0.013, 7.7], np.float32)[:, None, None]
    w = jbs.quantize(host_normal(rng, 2, K, 200) * sizes, "nvfp4", axis=1)
    np.testing.assert_allclose(as_decoded(w, backend), oracle.values(w), rtol=2.0**-23, atol=0)


@pytest.mark.gpu
@pytest.mark.hopper
def test_persistent_ctas_take_several_tiles(rng):
    cotangent, w = normal(rng, 3000, 200), random_weight(rng, "mxfp4", 4100, 200)
    gradient = forced_dgrad(None, cotangent, transposed(w, "sm90"), backend="sm90")
    oracle.assert_product(gradient, cotangent, oracle.values(w).T)
