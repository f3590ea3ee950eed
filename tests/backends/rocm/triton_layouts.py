"""Prints tests/fixtures/gfx950_layouts.json: where Triton puts an MFMA's operands, scales and accumulators.

It needs no GPU. Each layout gives, for every bit of an item's number and of its lane's, what that bit adds to the row
and the column.
"""

import json
import re

import triton
import triton.language as tl
from triton._C.libtriton import gluon_ir, ir
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon.language import DotOperandLayout
from triton.experimental.gluon.language.amd import AMDMFMALayout, cdna4

TYPES = {"e4m3": "fp8e4nv", "e5m2": "fp8e5", "e2m1": "u8", "bf16": "bf16", "fp16": "fp16", "i8": "i8"}


@triton.jit
def tile(pointer, rows: tl.constexpr, columns: tl.constexpr):
    return pointer + tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@triton.jit
def matmul(a, b, scales, out, size: tl.constexpr, depth: tl.constexpr, items: tl.constexpr, format: tl.constexpr):
    a, b = tl.load(tile(a, size, items)), tl.load(tile(b, items, size))
    if a.dtype.is_fp8() or a.dtype.is_uint8():
        scale = tl.load(tile(scales, size, depth // 32))
        sums = tl.dot_scaled(a, scale, format, b, scale, format)
    else:
        sums = tl.dot(a, b)
    tl.store(tile(out, size, size), sums)


def layouts(format, size, depth):
    items = depth // 2 if format == "e2m1" else depth  # a byte is one of Triton's
    constants = {"size": 128, "depth": 4 * depth, "items": 4 * items, "format": format}  # it widens small ones
    pointers = {"a": f"*{TYPES[format]}", "b": f"*{TYPES[format]}", "scales": "*u8", "out": "*fp32"}
    source = triton.compiler.ASTSource(matmul, pointers | dict.fromkeys(constants, "constexpr"), constants)
    code = triton.compile(source, GPUTarget("hip", "gfx950", 64), {"num_warps": 4, "matrix_instr_nonkdim": size}).asm
    instruction = re.findall(r"^\s*(v_mfma.*)", code["amdgcn"], re.MULTILINE)[0]
    (k_width,) = set(re.findall(r"kWidth = (\d+)", code["ttgir"]))

    context = ir.context()
    ir.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context)

    def bases(layout, *shape):
        linear = builder.to_linear_layout(layout._to_ir(builder), list(shape))
        return {"item": linear.reg_bases, "lane": linear.lane_bases}

    sums = AMDMFMALayout(version=4, instr_shape=[size, size, depth], transposed=False, warps_per_cta=[1, 1])
    a, b = (DotOperandLayout(index, sums, int(k_width)) for index in (0, 1))
    found = {"format": format, "size": size, "depth": depth, "instruction": instruction.split()[0]}
    found |= {"a": bases(a, size, items), "b": bases(b, items, size), "sums": bases(sums, size, size)}
    if format[0] == "e":
        found["cbsz"] = int((re.findall(r"cbsz:(\d)", instruction) or [0])[0])
        for name, operand in (("a_scales", a), ("b_scales", b)):
            found[name] = bases(cdna4.get_mfma_scale_layout(operand, [size, depth // 32]), size, depth // 32)
    return found


if __name__ == "__main__":
    cases = [(format, *shape) for format in ("e4m3", "e5m2", "e2m1") for shape in ((16, 128), (32, 64))]
    cases += [("bf16", 16, 32), ("bf16", 32, 16), ("fp16", 16, 32), ("i8", 16, 64)]
    print("[\n" + ",\n".join(json.dumps(layouts(*case)) for case in cases) + "\n]")
