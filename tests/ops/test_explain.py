"""Checks what `explain` reports, and what happens on a GPU for which there is no kernel."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import native, registry
from jax_blockscale.backends.cuda import backend, compiler
from jax_blockscale.backends.cuda.device import Gpu
from support.operands import abstract, abstract_weight
from support.oracles import oracle

K = N = 4096


def lower_for_cuda(*operands, **options):
    return jax.jit(lambda x, w: jbs.matmul(x, w, **options)).trace(*operands).lower(lowering_platforms=("cuda",))


@pytest.fixture
def fresh_warnings():
    registry.warn_of_fallback.cache_clear()
    jax.clear_caches()


@pytest.mark.nvrtc
def test_sm90_needs_no_gpu():
    def layer(x, w):
        return jbs.matmul(x, w, bias=jnp.ones(N))

    w = abstract_weight("mxfp4", K, N, target="sm90")
    (decode,), (prefill,) = (jbs.explain(layer, abstract(m, K), w, target="sm90") for m in (1, 8192))
    assert (decode.op, decode.implementation, decode.fused) == ("matmul", "sm90", ("bias",))
    assert (decode.config["block_m"], decode.config["prepared"], decode.config["persistent"]) == (8, True, False)
    assert prefill.config["persistent"]


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "x_format", "m", "shown"),
    [
        ("sm90", None, 16, {"tensor_cores": "bf16", "expands": False}),
        ("sm90", "mxfp8", 8192, {"tensor_cores": "fp8", "expands": True}),
        ("sm120", "mxfp4", 16, {"tensor_cores": "scaled_fp4"}),
        ("sm100", "mxfp8", 16, {"tensor_cores": "mxf8f6f4"}),
        ("sm100", None, 16, {"borrowed_from": "sm80"}),
        ("cpu", None, 16, {"level": native.cpu_isa()}),
    ],
)
def test_the_keys_that_the_docs_show_keep_their_names(monkeypatch, target, x_format, m, shown):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    w = abstract_weight("mxfp4", K, N, target=target, input_format=x_format)
    (report,) = jbs.explain(jbs.matmul, abstract(m, K, format=x_format), w, target=target)
    assert report.config.items() >= (shown | {"prepared": True, "w": f"mxfp4[{K},{N}]"}).items()


def test_the_default_is_what_would_run(implementation):
    if implementation == "sm80" and not registry.BACKENDS["sm90"].unavailable(assume_hardware=False):
        pytest.skip("Hopper has kernels of its own")
    if implementation != "reference" and not registry.BACKENDS[implementation].is_verified:
        pytest.skip("it runs only when named")
    named = "reference" if implementation == "reference" else None
    w = abstract_weight("mxfp4", K, N, target="sm90")
    (report,) = jbs.explain(lambda x, w: jbs.matmul(x, w, implementation=named), abstract(1, K), w)
    assert report.implementation == implementation


def test_explain_looks_inside_transformations_and_prints_a_table():
    def model(x, layers, head):
        x, _ = jax.lax.scan(lambda x, w: (jax.vmap(lambda row: row @ w)(x), None), x, layers)
        return jax.jit(jbs.matmul)(x, head), jbs.matmul(x, x.T)

    weights = abstract_weight("nvfp4", 2, K, N, target="cpu"), abstract_weight("mxfp8", K, N, target="cpu")
    isa = native.cpu_isa()
    assert str(jbs.explain(model, abstract(3, K), *weights, target="cpu")).splitlines() == [
        "op      implementation  fused  config",
        f"matmul  cpu             -      x=bfloat16[3,1,4096] w=nvfp4[1,4096,4096] prepared=True level={isa}",
        f"matmul  cpu             -      x=bfloat16[3,4096] w=mxfp8_e4m3[4096,4096] prepared=True level={isa}",
        "matmul  reference       -      x=bfloat16[3,4096] w=bfloat16[4096,3] reason=neither operand is quantized",
    ]


@pytest.mark.parametrize("precision", [None, "highest"])
def test_which_tensor_cores_each_pair_uses(monkeypatch, precision):
    monkeypatch.setattr(compiler, "unavailable", lambda: None)
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    for x_format, w_format in [*oracle.FP8_PAIRS, ("nvfp4", "nvfp4"), ("mxfp8", "nvfp4"), ("fp8_row", "mxfp8")]:
        w = jax.eval_shape(
            functools.partial(jbs.prepare, input_format=x_format, target="sm90"),
            abstract_weight(w_format, K, N, target="sm90"),
        )
        matmul = functools.partial(jbs.matmul, input_format=x_format, precision=precision)
        quantizing, report = jbs.explain(matmul, abstract(16, K), w, target="sm90")
        is_pair = (x_format, w_format) in oracle.FP8_PAIRS
        assert (quantizing.op, quantizing.implementation, report.implementation) == ("quantize", "sm90", "sm90")
        assert report.config["tensor_cores"] == ("fp8" if is_pair and not precision else "bf16")
        assert report.config["prepared"] == (not (is_pair and precision))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [
        (backend, "local_gpu", Gpu("T4", (7, 5), 40, 64 << 10), "T4 is older than Ampere"),
        (backend, "local_gpu", Gpu("X1", (99, 0), 40, 64 << 10), "cannot compile for sm_990"),
        (compiler, "unavailable", "NVRTC is missing", "NVRTC is missing"),
    ],
)
def test_a_gpu_without_a_kernel(monkeypatch, module, name, value, reason):
    monkeypatch.setattr(module, name, lambda: value)
    w = abstract_weight("mxfp4", K, N, target="sm90")
    with pytest.warns(RuntimeWarning, match=reason):
        lower_for_cuda(abstract(1, K), w)
    assert "custom_call" not in lower_for_cuda(abstract(2, K), w).as_text()  # and no second warning
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(abstract(1, K), w, implementation="sm80")
    registry.warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match=reason):
        jax.jit(lambda y: jbs.apply_epilogue(jnp.tanh, y)).trace(abstract(1, K)).lower(lowering_platforms=("cuda",))


def test_leaves_that_are_no_arrays_are_not_traced():
    def layer(x, options):
        return options["name"], options["activation"](jbs.matmul(x, options["w"])[: options["rows"]])

    options = {"w": abstract_weight("mxfp4", 64, 8), "activation": jax.nn.gelu, "rows": 1, "name": "up"}
    assert [report.op for report in jbs.explain(layer, abstract(2, 64), options)] == ["matmul"]
