"""Checks how hipRTC is found and called, and what the gfx950 back end refuses."""

import functools
import sys
import types

import jax
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import registry
from jax_blockscale.backends.rocm import compiler
from support.gpu import amd_tools, header_edits
from support.operands import abstract, abstract_weight

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ROCm is for Linux")

X, W = abstract(3, 128), abstract_weight("mxfp4", 128, 8)


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


def test_it_runs_only_when_named():
    assert registry.choose(None, "rocm", None)[0] is None
    with pytest.raises(ValueError, match="implementation='gfx950' runs on rocm, but the platform is cpu"):
        jbs.explain(functools.partial(jbs.matmul, implementation="gfx950"), X, W, target="cpu")


def test_an_old_hiprtc_is_refused(rocm):
    (rocm / "libhiprtc.so.6").touch()
    with pytest.raises(ValueError, match=r"there is no libhiprtc\.so\.7 or later in .*; install ROCm 7 or newer"):
        jbs.explain(jbs.matmul, X, W, target="gfx950")


def test_a_damaged_hiprtc_is_refused(rocm):
    (rocm / "libhiprtc.so.10").touch()
    assert "libhiprtc.so.10: file too short" in compiler.unavailable()


@pytest.mark.parametrize(
    ("capability", "reason"), [("gfx942", "MI300X is gfx942, not gfx950"), ("gfx950:sramecc+:xnack-", None)]
)
def test_other_cards_are_refused(monkeypatch, capability, reason):
    device = types.SimpleNamespace(device_kind="MI300X", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    monkeypatch.setattr(compiler, "unavailable", lambda: None)
    assert registry.BACKENDS["gfx950"].unavailable(assume_hardware=False) == reason


def test_too_many_splits_are_refused():
    with pytest.raises(ValueError, match="split_k=33 is more than the 32"):
        jax.eval_shape(functools.partial(jbs.matmul, split_k=33, implementation="gfx950"), X, W)


@pytest.mark.gfx950(simulated=False)
class TestOnAnOlderHiprtc:
    """That hipRTC compiles for the card before gfx950, so the instructions that are new are taken out."""

    @pytest.fixture(autouse=True)
    def older(self, monkeypatch):
        headers = header_edits.edited(compiler.headers(), [header_edits.GFX942_COPIES])
        new = ("scale_f32_16x16x128_f8f6f4", "f32_16x16x32_bf16", "f32_16x16x32_f16", "i32_16x16x64_i8")
        macros = "".join(f"#define __builtin_amdgcn_mfma_{name}(a, b, acc, ...) acc\n" for name in new)
        macros += "#define __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, scale, byte) float(codes)\n"
        headers["gfx950/instructions.cuh"] = macros + headers["gfx950/instructions.cuh"]
        monkeypatch.setattr(compiler, "headers", lambda: headers)
        monkeypatch.setattr(compiler, "ARCHITECTURE", "gfx942")
        monkeypatch.setattr(compiler, "_library_path", lambda: (amd_tools.PREFIX / "lib/libhiprtc.so").resolve())

    def test_kernels_compile_and_are_cached(self, monkeypatch, tmp_path):
        def layer(x, w, key):
            y = jbs.matmul(x, w, epilogue=jax.nn.gelu, input_format="mxfp8"), jbs.matmul(x, w, out_format="mxfp4")
            return y, jbs.dot_product_attention(key, key, key), jbs.dot_product_attention(key, key, key, compute="fp8")

        monkeypatch.setenv("JAX_BLOCKSCALE_CACHE_DIR", str(tmp_path))
        jbs.explain(layer, X, W, key := abstract(1, 9, 1, 64), target="gfx950")
        assert [entry.read_bytes()[32:36] for entry in tmp_path.iterdir()] == [b"\x7fELF"] * 5

        compiler.code_object.cache_clear()
        monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("it compiled again"))
        jbs.explain(layer, X, W, key, target="gfx950")
        compiler.code_object.cache_clear()

    def test_an_error_comes_with_its_log(self):
        with pytest.raises(RuntimeError, match=r"(?s)hipRTC could not compile.*undeclared identifier 'nothing'"):
            compiler.code_object("int f() { return nothing; }\n")
