"""This module writes the C++ wrappers of Hopper's warpgroup MMA (`wgmma`), whose instruction lists every register."""


def source(
    name: str, columns: int, types: str, from_registers: bool, transposes_b: bool = False, transposes_a: bool = False
) -> str:
    """Returns the definition of `name<kAdds>(acc, a, b)`, which cc/kernels/sm90/wgmma.cuh describes.

    `types` is the instruction's suffix: the types of the accumulator, A and B. With `from_registers`, A is in
    registers, and not in shared memory. With `transposes_b`, B has its columns contiguous in shared memory, and not its
    K. With `transposes_a`, so has A its rows.
    """
    count, is_integer, is_16_bit = columns // 2, types.startswith("s32"), types.endswith("16")
    acc = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{"r" if is_integer else "f"}"(acc.values[{i}])' for i in range(count))
    if from_registers:
        type, a = "const Fragment&", f"{{{', '.join(f'%{count + 2 + i}' for i in range(4))}}}"
        inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        type, a, inputs = "u64", f"%{count + 2}", '"l"(a)'
    signs = "" if is_integer else ", 1, 1"
    transposes = f"{'' if from_registers else f', {int(transposes_a)}'}, {int(transposes_b)}" if is_16_bit else ""
    return f"""\
template <bool kAdds>
__forceinline__ void {name}(Accumulator<{columns}{", int" * is_integer}>& acc, {type} a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k{16 if is_16_bit else 32}.{types}"
               " {{{acc}}}, {a}, %{count}, %{count + 1}{signs}{transposes};"
               : {outputs}
               : "l"(b), "n"(int(kAdds)), {inputs});
}}
"""
