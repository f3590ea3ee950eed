"""Checks the `sm120` kernels as far as is possible without a GPU."""

import functools
import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.array import storage
from jax_blockscale.backends import registry
from jax_blockscale.backends.cuda import backend, compiler
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.matmul import candidates
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats
from jax_blockscale.backends.cuda.sm120.backend import Sm120
from jax_blockscale.formats import Format
from support.gpu import cutlass_headers, kernel_variants
from support.gpu.cards import RTX_3090
from support.gpu.disassembly import disassemble
from support.operands import abstract, abstract_weight
from support.oracles import oracle
from support.paths import SIMULATORS

pytestmark = pytest.mark.nvrtc

build = functools.partial(kernel_variants.build, "sm120")
ELEMENTS = {"mxfp4": "E2M1", "nvfp4": "E2M1", **{name: name[-4:].upper() for name in oracle.MX if "_" in name}}


def weight(x_format, format, *leading):
    return abstract_weight(format, *leading, 2880, 4096, target="sm120", input_format=x_format)


# One pair for each kind of MMA. The others differ from the last in their types, and in how they spread their codes.
KINDS = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp4")]


def shapes(x_format, format):
    operands = OperandFormats(Format(format), x_format=Format(x_format))
    return [shape for is_ragged in (False, True) for shape in candidates.shapes(operands, Sm120.nominal_gpu, is_ragged)]


def variants():
    """Yields every kernel of each kind of MMA. Those of more than 8 rows, which take longer to compile, are slow."""
    for pair in KINDS:
        for shape in shapes(*pair):
            name = "-".join([*pair, kernel_variants.name(shape), *["ragged"] * shape.is_ragged])
            yield pytest.param(pair, shape, id=name, marks=[pytest.mark.slow] * (shape.block_m > 8))


@pytest.mark.parametrize(("pair", "shape"), list(variants()))
def test_every_variant_has_its_instruction_and_no_spills(pair, shape, monkeypatch):
    assert_compiles(*pair, shape, monkeypatch)


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, id="-".join(pair), marks=() if pair[1] == "mxfp6_e2m3" == pair[0] else pytest.mark.thorough)
        for pair in oracle.SCALED_PAIRS
        if pair not in KINDS
    ],
)
def test_the_other_pairs(pair, monkeypatch):
    """Each pair is compiled in one tile shape, unless JBS_TEST_EVERY_KERNEL=1."""
    every = shapes(*pair)
    one = every[oracle.SCALED_PAIRS.index(pair) % len(every)]
    for shape in every if kernel_variants.EVERY_KERNEL else [one]:
        assert_compiles(*pair, shape, monkeypatch)


def assert_compiles(x_format, format, shape, monkeypatch):
    built, compile = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *arguments: built.append(compile(*arguments)) or built[-1])
    if shape.is_ragged:
        kernel, arguments = kernel_variants.forced_ragged, (weight(x_format, format, 8), abstract(8, dtype=jnp.int32))
    else:
        kernel, arguments = kernel_variants.forced, (weight(x_format, format), abstract(4096))
    (report,), spilled = build(
        functools.partial(kernel, shape, backend="sm120"), abstract(16, 2880, format=x_format), *arguments
    )
    assert (spilled, report.config["architecture"], report.config["prepared"]) == (0, "sm_120a", True), shape

    expected = "OMMA.SF.16864" if x_format == format in oracle.FP4 else "QMMA.SF.16832"
    (instruction,) = set(re.findall(r"\w+MMA\S*", disassemble(built[0].cubin)))
    assert instruction.startswith(f"{expected}.F32.{ELEMENTS[format]}.{ELEMENTS[x_format]}.")


def test_a_batch_of_activations_keeps_its_tensor_scales():
    (report,), _ = build(jbs.matmul, abstract(2, 5, 2880, format="nvfp4"), weight("nvfp4", "nvfp4", 2))
    assert report.config["tensor_cores"] == "scaled_fp4"


def test_which_pairs_it_takes():
    taken = {
        pair for pair in itertools.product(oracle.FORMATS, repeat=2) if Sm120().takes_quantized(*map(Format, pair))
    }
    assert taken == set(oracle.SCALED_PAIRS)


def test_other_pairs_take_bfloat16_tensor_cores():
    reports, _ = build(functools.partial(jbs.matmul, input_format="mxfp8"), abstract(1, 2880), weight("mxfp8", "nvfp4"))
    assert (reports[-1].config["tensor_cores"], reports[-1].config["prepared"]) == ("bf16", True)


def test_it_runs_only_when_named_and_on_its_card(monkeypatch):
    monkeypatch.setattr(backend, "local_gpu", lambda: Gpu("GB10", (12, 1), 48, 99 << 10))
    assert registry.choose(None, "cuda", None)[0].name == "sm80"
    assert registry.choose("sm120", "cuda", None)[0].architecture == "sm_121a"
    monkeypatch.setattr(backend, "local_gpu", lambda: RTX_3090)
    with pytest.raises(ValueError, match="RTX 3090 does not have compute capability 12"):
        registry.choose("sm120", "cuda", None)


class TestAgainstCutlass:
    def test_each_instruction_assembles_to_the_same_code(self):
        """CUTLASS's statements are taken from its header, with all selectors zero as it has them."""
        text = cutlass_headers.header("cute/arch/mma_sm120.hpp")
        assert set(re.findall(r"uint16_t [tb]id[AB] = (\d+);", text)) == {"0"}
        pattern = r'asm volatile\(\s*"mma[^"]*block_scale.scale_vec::(\d)X[^"]*f32\.(\w+)\.(\w+)\.f32.*?\(tidB\)\);'
        statements = list(re.finditer(pattern, text, re.DOTALL))
        assert len(statements) == 27
        kinds = {"1": "kBytes", "2": "kMxfp4", "4": "kNvfp4"}
        theirs = [statement[0].replace(" volatile", "") for statement in statements]
        operands = "d, {a0, a1, a2, a3}, {b0, b1}, sfa0, sfb0"
        ours = [f"scaled_mma<Kind::{kinds[s[1]]}, Element::{s[2]}, Element::{s[3]}>({operands});" for s in statements]

        def machine_code(lines):
            source = f"""#include "sm120/instructions.cuh"
            using namespace jbs;
            using namespace sm120;
            using uint32_t = u32;
            __global__ void kernel(float4* results, const u32* words) {{
              const u32* own = words + 8 * threadIdx.x;
              const u32 a0 = own[0], a1 = own[1], a2 = own[2], a3 = own[3], b0 = own[4], b1 = own[5];
              const u32 sfa0 = own[6], sfb0 = own[7];
              constexpr u16 bidA = 0, tidA = 0, bidB = 0, tidB = 0;
              float d[4] = {{}}, &d0 = d[0], &d1 = d[1], &d2 = d[2], &d3 = d[3], &c0 = d0, &c1 = d1, &c2 = d2, &c3 = d3;
              {"".join(lines)}
              results[threadIdx.x] = {{d0, d1, d2, d3}};
            }}"""
            return disassemble(compiler.build(source, "sm_120a").cubin)

        assert (code := machine_code(ours)) == machine_code(theirs)
        assert code.count("MMA.SF") == 27

    @staticmethod
    def layouts(mma_k):
        """Returns the layouts of A, B, C and both scales. The rows of A and C and the columns of B count fastest."""
        sm80, sm120 = (cutlass_headers.header(f"cute/atom/mma_traits_{name}.hpp") for name in ("sm80", "sm120"))
        scaled = sm120, f"struct MMA_Traits<SM120::BLOCKSCALED::SM120_16x8x{mma_k}_TN_VS"
        codes = scaled if mma_k == 64 else (sm80, "struct MMA_Traits<SM80_16x8x32_S32S8S8S32_TN>")
        places = (*codes, "ALayout"), (*codes, "BLayout"), (sm80, "", "SM80_16x8_Row")
        return [cutlass_headers.layout(*each) for each in (*places, (*scaled, "SFALayout"), (*scaled, "SFBLayout"))]

    @pytest.mark.parametrize("mma_k", [32, 64])
    def test_the_simulator_has_their_fragments(self, mma_k):
        a, b, c, a_scales, b_scales = self.layouts(mma_k)
        facts = [
            *(f"same(a_element<{mma_k}>{at}, {index % 16}, {index // 16})" for at, index in np.ndenumerate(a)),
            *(f"same(b_element<{mma_k}>{at}, {index // 8}, {index % 8})" for at, index in np.ndenumerate(b)),
            *(f"same(c_element{at}, {index % 16}, {index // 16})" for at, index in np.ndenumerate(c)),
            *(f"lane_with_a_scales({row}) == {list(a_scales[:, 0]).index(row)}" for row in range(16)),
            *(f"lane_with_b_scales({column}) == {list(b_scales[:, 0]).index(column)}" for column in range(8)),
        ]
        source = f"""{(SIMULATORS / "sm120" / "fragments.cuh").read_text()}
        using namespace simulator;
        constexpr bool same(At at, int row, int column) {{ return at.row == row && at.column == column; }}
        {"".join(f"static_assert({fact});" for fact in facts)}"""
        assert compiler.build(source, "sm_120a").cubin

    def test_a_tile_of_fp4_is_their_fragment_of_each_warp(self, rng):
        """Rows r and r + 8 of an MMA are neighbours along N."""
        q = oracle.random_quantized(rng, "mxfp4", (64, 64))
        tile = np.asarray(storage.leaves(jbs.prepare(q, input_format="mxfp4", target="sm120")).tiles)[0, 0]
        k, row = np.divmod(self.layouts(64)[0], 16)
        expected = oracle.unpack(q.to_packed().data, 4).reshape(4, 16, 64)[:, row % 8 * 2 + row // 8, k]
        np.testing.assert_array_equal(oracle.unpack(tile[:2048], 4).reshape(4, 32, 32), expected)
