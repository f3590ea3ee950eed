"""Compares the `sm100` kernel's descriptors and layouts, and the simulator's, with those in CUTLASS's headers."""

import itertools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.formats import SPECS, Format
from simulators.sm100 import sm100_simulator
from support.gpu.cutlass_headers import header
from support.oracles import oracle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra installs CUTLASS on Linux only")

ELEMENTS = {"mxfp4": "E2M1", "mxfp6_e2m3": "E2M3", "mxfp6_e3m2": "E3M2", "mxfp8_e4m3": "E4M3", "mxfp8_e5m2": "E5M2"}
SHAPES = [(128, 16), (128, 112), (128, 256), (256, 128), (256, 192)]
# By the bytes of a row: the swizzle, and the layout in units of 16 bytes that CUTLASS documents for it.
MATRICES = {16: ("NONE", "INTERLEAVE"), 64: ("64B", "B64"), 128: ("128B", "B128")}
PLACES = [(0x400, 0), (0x1000400, 96), (0x38C00, 7 * 512)]  # the second is in a cluster's second CTA


def definitions():
    text = header("cute/arch/mma_sm100_desc.hpp")
    names = "LayoutType SmemDescriptor MXF8F6F4Format MXF4Format ScaleFormat InstrDescriptorBlockScaled"
    found = (
        re.search(rf"^(enum class|union) {name}\b.*?^}};", text, re.DOTALL | re.MULTILINE) for name in names.split()
    )
    return "\n".join(match[0] for match in found).replace("CUTE_HOST_DEVICE", "")


def instruction_descriptors():
    """Yields pairs of C++ expressions: our descriptor, and CUTLASS's."""
    for (x, w), (m, n), byte in itertools.product(oracle.SCALED_PAIRS, SHAPES, range(4)):
        if (x, w) != ("mxfp8_e4m3", "mxfp4") and ((m, n), byte) != (SHAPES[0], 0):
            continue
        specs = SPECS[Format(w)], SPECS[Format(x)]
        formats = f"{{{', '.join(cpp.encoding(spec.element) for spec in specs)}, {specs[0].block}}}"
        a, b = ("MXF4Format::E2M1" if x == w in oracle.FP4 else f"MXF8F6F4Format::{ELEMENTS[f]}" for f in (w, x))
        fields = {"a_format": a, "b_format": b, "scale_format": f"ScaleFormat::{'UE4M3' if w == 'nvfp4' else 'UE8M0'}"}
        fields |= {"m_dim": m >> 4, "n_dim": n >> 3, "a_sf_id": byte, "b_sf_id": byte}
        yield f"instruction_descriptor({formats}, {m}, {n}, {byte})", filled("InstrDescriptorBlockScaled", fields)


def matrix_descriptors():
    text = header("cute/atom/mma_traits_sm100.hpp")
    for (row_bytes, (swizzle, name)), (address, offset) in itertools.product(MATRICES.items(), PLACES):
        row, along = re.search(rf"::{name} +: .* o \(\(8,n\),2\):\(\((\d),SBO\),(\w+)\)", text).groups()
        fields = {
            "start_address": (address + offset) >> 4,
            "version": 1,
            "layout_type": f"LayoutType::SWIZZLE_{swizzle}",
        }
        # A scale tile's rows have no second 16 bytes.
        fields |= {"stride_byte_offset": 8 * int(row), "leading_byte_offset": 0 if along == "LBO" else along}
        yield f"matrix_descriptor<{row_bytes}>({address}, {offset})", filled("SmemDescriptor", fields)


def filled(union, fields):
    assignments = " ".join(f"d.{name}_ = int({value});" for name, value in fields.items())
    return f"[] {{ {union} d{{}}; {assignments} return d.desc_; }}()"


def layout(path, after, **values):
    """Returns the index at each coordinate of the first layout that follows `after`. The first mode is fastest."""
    text = header(path)
    shape, strides = re.search(r"Layout ?<\s*(Shape.*?)(Stride.*?);", text[text.index(after) :], re.DOTALL).groups()
    for name, value in values.items():
        shape = re.sub(rf"Int<{name}>|\b{name}\b", f"_{value}", shape.replace("MMA_MN/SUBPART_DPs", "ROW_GROUPS"))
    shape, strides = ([int(n) for n in re.findall(r"\b_(\d+)", part)] for part in (shape, strides))
    return np.tensordot(strides, np.indices(shape), 1).ravel(order="F")


DESCRIPTORS = {"instruction": instruction_descriptors, "matrix": matrix_descriptors}
# Two scale tiles, each word of which holds its row, are copied to tensor memory. Then every cell holds its own place.
PROBE = """
  constexpr Config C{{.block_m = 256, .warpgroups_n = 1, .wg_k_tiles = 2}, 1, {kE4m3, kE4m3, 32}};
  struct Shared { ScaleTile tiles[2]; sm90::Barrier done; u32 address; };
  Shared& shared = *reinterpret_cast<Shared*>(cpu::block().shared + 1024);
  for (int row = 0; row < 256; ++row) shared.tiles[row / 128].of_row(row % 128) = row;
  for (int row = 0; row < 128; ++row) tile[row] = (u8*)&shared.tiles[0].of_row(row) - (u8*)shared.tiles;
  shared.done.init(1);
  TensorCore<1>::allocate(shared.address, 512);
  ScaleColumns<C, Side::kActivations>{0}.fill(shared.tiles);
  TensorCore<1>::commit(shared.done);
  memcpy(columns, simulator::sm().cells, 8 * 128 * 4);
  __syncwarp();
  for (int i = 0; i < 16 * 8; ++i) simulator::sm().cells[i % 8][i / 8] = i;
  store_vector(fragments + 4 * threadIdx.x, load_16_lanes_by_8(0));
"""


@pytest.fixture(scope="module")
def probed():
    """Returns what the kernel's headers and the simulator give, from one run on the CPU."""
    parameters, shapes = Parameters(), {"tile": (128,), "columns": (8, 128), "fragments": (32, 4)}
    words = {name: list(pairs()) for name, pairs in DESCRIPTORS.items()}
    shapes |= {name: (len(pairs), 2, 2) for name, pairs in words.items()}
    body = "".join(
        f"auto* {name} = {parameters.result(jax.ShapeDtypeStruct(shape, jnp.int32))};" for name, shape in shapes.items()
    )
    for name, pairs in words.items():
        body += (
            f"{{ const u64 words[] = {{{', '.join(itertools.chain(*pairs))}}}; memcpy({name}, words, sizeof(words)); }}"
        )
    parameters.integer(0)
    preamble = f"#include <stdint.h>\nusing namespace sm100;\n{definitions()}"
    kernel = Kernel("probe", ["sm100/tensor_memory.cuh"], body + PROBE, 1, 32, parameters, preamble)
    with jax.default_device(jax.devices("cpu")[0]):
        return dict(zip(shapes, map(np.asarray, sm100_simulator.OnCpu().run([kernel])), strict=True))


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_descriptor_bits(probed, name):
    ours, theirs = probed[name].swapaxes(0, 1)
    assert len(np.unique(theirs, axis=0)) >= 9
    np.testing.assert_array_equal(ours, theirs)


def test_the_scale_tile(probed):
    theirs = layout("cutlass/detail/sm100_blockscaled_layout.hpp", "using SfKMajorAtom", SFVecSize=1)
    np.testing.assert_array_equal(probed["tile"] + np.arange(4)[:, None], theirs.reshape(4, 128))


def test_where_scales_lie_in_tensor_memory(probed):
    """CUTLASS numbers bytes down the lanes first."""
    sizes = {"SUBPART_DPs": 32, "ROW_GROUPS": 8, "REP": 4, "MMA_VS": 1, "MMA_NSF": 1}
    theirs = layout("cute/atom/mma_traits_sm100.hpp", "// SFB,         4x1 data path", **sizes).reshape(4, 256)
    np.testing.assert_array_equal(probed["columns"][theirs // 512, theirs % 128], np.tile(np.arange(256), (4, 1)))


def test_the_fragments_of_a_load(probed):
    text = header("cute/atom/copy_traits_sm100.hpp")
    start = text.index("using DstLayout", text.index("struct Copy_Traits<SM100_TMEM_LOAD_16dp256b1x>"))
    bits = layout("cute/atom/copy_traits_sm100.hpp", text[start : start + 200]).reshape(4, 32, 32)
    np.testing.assert_array_equal(probed["fragments"], bits[:, 0].T // 32)


def test_instructions_are_spelled_alike():
    ours = (sm100_simulator.KERNELS / "sm100" / "instructions.cuh").read_text()
    names = set(re.findall(r"tcgen05\.[\w.:%]+(?<!kind::)(?=[ ;])", ours))
    names |= {f"tcgen05.mma.cta_group::%0.kind::{kind}" for kind in re.findall(r'JBS_MMA\("(.*)"\)', ours)}
    paths = "mma_sm100_umma", "copy_sm100", "tmem_allocator_sm100"
    theirs = "".join(map(header, [*(f"cute/arch/{path}.hpp" for path in paths), "cutlass/arch/barrier.h"]))
    # CUTLASS has no such fences, and leaves out the block size where a kind has only one.
    names = {
        name.replace("mxf8f6f4.block_scale.block32", "mxf8f6f4.block_scale") for name in names if "fence" not in name
    }
    assert len(names) == 11
    assert not [name for name in names for group in "12" if name.replace("%0", group) not in theirs]
