"""Holds the edits that tests and simulators make to the kernels' headers, as text.

Most are used only on a GPU or with AMD's compiler. tests/backends/gpu/test_header_edits.py checks on any machine that
each still applies.
"""

from typing import NamedTuple

from jax_blockscale.backends.cuda import compiler


class Edit(NamedTuple):
    """An `Edit` replaces `old`, which must occur exactly `count` times in `header`, with `new`."""

    header: str  # its path under cc/kernels
    old: str
    new: str
    count: int = 1

    def applied_to(self, text):
        found = text.count(self.old)
        assert found == self.count, f"{self.header} has {self.old!r} {found} times, and not {self.count}"
        return text.replace(self.old, self.new)


def edited(headers, edits):
    """Returns a copy of `headers`, which maps paths to texts, with `edits` made in order."""
    headers = dict(headers)
    for edit in edits:
        headers[edit.header] = edit.applied_to(headers[edit.header])
    return headers


def edited_for_nvrtc(edits):
    """Returns the headers that NVRTC is now given, whose paths and texts are bytes, with `edits` made in order."""
    headers = edited({path.decode(): text.decode() for path, text in compiler._headers().items()}, edits)
    return {path.encode(): text.encode() for path, text in headers.items()}


def _prepend(header, signature, statement):
    return Edit(header, f"{signature} {{", f"{signature} {{ {statement}")


# Hooks for the simulator of sm100.

_MBARRIER = "common/ptx/mbarrier_cluster.cuh"
SM100_HOOKS_ON_HOPPER = (
    _prepend(_MBARRIER, "void wait(u32 parity)", "simulator::wait_patiently(this, parity);"),
    _prepend(_MBARRIER, "void arrive_if(bool condition)", "simulator::before_arrival();"),
    _prepend(_MBARRIER, "void arrive_in_if(bool condition, int rank)", "simulator::before_arrival();"),
    _prepend(
        "common/ptx/tma.cuh",
        "void load(void* to, int3 at, Barrier& barrier) const",
        "if (simulator::load_if_packed(this, to, at, &barrier)) return;",
    ),
)
SM100_HOOKS_ON_CPU = (
    Edit(
        "sm100/matmul/kernel.cuh",
        "extern __shared__ __align__(1024) u8 memory[]",
        "u8* memory = cpu::block().shared + 1024",
    ),
)

# Edits for compute-sanitizer.

_QUANTIZE, _PIPELINE = "common/quantize/quantize.cuh", "common/pipeline/tma_pipeline.cuh"
# Each of its tools must report an edit that breaks a kernel.
SANITIZER_FAULTS = {
    "memcheck": Edit(_QUANTIZE, "row >= m.rows || start", "start"),
    "racecheck": Edit(_QUANTIZE, "    __syncthreads();\n\n", ""),
    "synccheck": Edit(_QUANTIZE, "__syncthreads();\n\n", "if (threadIdx.x != 5) __syncthreads();"),
}
# Racecheck does not carry the order of a __syncwarp() on through the arrival of one lane.
EVERY_LANE_RELEASES = (
    Edit(_PIPELINE, "consumer_warps * kBlocks", "consumer_warps * kBlocks * 32"),
    Edit(_PIPELINE, "exists && threadIdx.x % 32 < kBlocks", "exists"),
    Edit(
        _PIPELINE,
        "empty.arrive_in_if(arrives, threadIdx.x % kBlocks)",
        "static_for<kBlocks>([&](int rank) { empty.arrive_in_if(arrives, rank); })",
    ),
)
# Nor does racecheck honour a __syncthreads() that warps reach after different numbers of named barriers.
WARPGROUPS_TAKE_EQUAL_STEPS = Edit(
    "sm80/matmul/loader.cuh", "ceil_div(max(tiles_left_, 0), C.block_k_tiles())", "work.end_step - work.first_step"
)
# It also reports a race across the named barrier at which the latent consumers meet, unless they meet there twice.
_LATENT_MEETING = "sync_threads(kLatentBarriers, kAllThreads);"
LATENT_CONSUMERS_MEET_TWICE = Edit("sm90/attention/wide/latent_scores.cuh", _LATENT_MEETING, 2 * _LATENT_MEETING)
FOR_RACECHECK = (*EVERY_LANE_RELEASES, WARPGROUPS_TAKE_EQUAL_STEPS, LATENT_CONSUMERS_MEET_TWICE)
# These release each stage of Hopper's bfloat16 mainloop as soon as it is acquired, and not again.
_MAINLOOP = "sm90/matmul/mainloop_bf16.cuh"
STAGES_RELEASED_TOO_SOON = (
    Edit(_MAINLOOP, "pipeline.acquire();", "pipeline.acquire(); pipeline.release_current();"),
    Edit(_MAINLOOP, "step != work.first_step", "false"),
    Edit(_MAINLOOP, "\n    pipeline.release_current();\n  }", "}"),
)

# Faults in sm100's kernel, each with a pattern for how the simulator shows it.

WRONG_RESULT = r"\d+ of \d+ wrong"


def _sm100(header, old, new, symptom=WRONG_RESULT):
    return Edit(f"sm100/{header}.cuh", old, new), symptom


SM100_FAULTS = {
    "scale id": _sm100("descriptors", "scale_byte << 4 |", "(scale_byte ^ 1) << 4 |"),
    "swizzle": _sm100("descriptors", "kRowBytes == 128 ? 2", "kRowBytes == 128 ? 4"),
    "row of a scale": _sm100("matmul/config", "words[row % 32][row / 32]", "words[row / 4][row % 4]"),
    "element type": _sm100("descriptors", "3 - e.mantissa_bits", "e.mantissa_bits - 2"),
    "stride": _sm100("descriptors", "= 8 * kRowBytes / 16", "= 4 * kRowBytes / 16"),
    "stage's columns": _sm100("matmul/mainloop", "x_scales.of_block(block)", "memory.x_scales(0).of_block(block)"),
    "accumulation": _sm100("matmul/mainloop", "step > job.first_step || mma > 0", "true"),
    "neighbours": _sm100("tensor_memory", "threadIdx.x & 4", "!(threadIdx.x & 4)"),
    # On a GPU the rest would trap, or need not show.
    "version": _sm100("descriptors", "kVersion = 1", "kVersion = 0", "bits 46 to 48"),
    "scale type": _sm100("descriptors", "kind != Kind::kNvf4", "kind == Kind::kNvf4", "only UE8M0"),
    "shape": _sm100("descriptors", "mma_m / 128 << 27", "mma_m / 256 << 27", "no such shape"),
    "lanes": _sm100("tensor_memory", "warp_index() % 4 * 32", "0", "lanes that are not its own"),
    "columns": _sm100("tensor_memory", "{address_ + index * C.block_m}", "{512 - 4}", "not allocated"),
    "counted bytes": _sm100("matmul/loader", "* kBits / C.formats.container_bits()", "", "deadlock"),
    "fence": _sm100("matmul/accumulators", "fence_before_sync();", "", "no fence::before_thread_sync"),
    "other fence": _sm100("matmul/mainloop", "fence_after_sync();", "", "no fence::after_thread_sync"),
    "deallocation": _sm100("matmul/kernel", "memory.deallocate()", "", "leaves with tensor memory"),
    "peer's stage": _sm100(
        "matmul/kernel", "Blocks::is_leader() ? C.blocks() : 1", "1", f"{WRONG_RESULT}|the simulator refuses"
    ),
    "accumulator's wait": _sm100(
        "matmul/accumulators", "barriers.full[cursor.stage].wait(cursor.parity);", "", f"{WRONG_RESULT}|refuses"
    ),
}

# Faults in sm120's mainloop, each with the formats of x and w whose result it spoils.

_NVFP4, _MXFP4, _MIXED = ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp4")


def _sm120(pair, old, new):
    return Edit("sm120/matmul/mainloop.cuh", old, new), pair


SM120_FAULTS = {
    "a lane's scale bytes": _sm120(_MXFP4, "lane() % 2 ? 0x7632 : 0x5410", "lane() % 2 ? 0x5410 : 0x7632"),
    "a slice's scale": _sm120(_MIXED, "bytes >> 8 * slice", "bytes"),
    "a block's scale": _sm120(_MIXED, "scales[block / 4] >> block % 4 * 8", "scales[block / 4]"),
    "a lane's row": _sm120(_NVFP4, "n8 * kFragmentM + lane() / 4", "n8 * kFragmentM + lane() % 8"),
    "signs of scales": _sm120(_NVFP4, "    scales &= 0x7f7f7f7f;", ""),
    "mask of spread codes": _sm120(_MIXED, " & 0x3c3c3c3c", ""),
}

# Faults in gfx950's kernels, each with the kernel that it breaks.


def _gfx950(kernel, header, old, new, count=1):
    return Edit(f"gfx950/{header}.cuh", old, new, count), kernel


GFX950_FAULTS = {
    "a scale's index": _gfx950("scaled", "matmul/scaled", ">> 8 * Mma::group()", ">> 8 * (Mma::group() ^ 1)"),
    "OP_SEL": _gfx950("scaled", "instructions", "kByte, b_scales", "0, b_scales", count=2),
    "CBSZ": _gfx950("scaled", "instructions", "kE4M3, kE5M2,", "kE5M2, kE4M3,"),
    "BLGP": _gfx950("scaled", "instructions", "kE2M3, kE3M2,", "kE3M2, kE2M3,"),
    "FP8's halves": _gfx950("scaled", "matmul/scaled", "Mma::group(), Mma::kGroups)", "2 * Mma::group(), 1)"),
    "vmcnt": _gfx950("scaled", "matmul/pipeline", "* kCopies>", "* kCopies + 1>"),
    "the stage to refill": _gfx950("scaled", "matmul/pipeline", "empty = full;", "empty = (full + 1) % kStages;"),
    "a decoder's scale": _gfx950("decoding", "matmul/decoding", ">> k / 32 * 8", ">> k / 64 * 8"),
    "P's barrier": _gfx950("attention", "attention/probabilities", "barrier();\n    return lds_", "return lds_"),
    "the order of keys": _gfx950("attention", "attention/flash", "key_of(mma, Mma::row()))", "16 * mma + Mma::row())"),
}
# The card before gfx950 has no 16-byte copy into LDS.
GFX942_COPIES = Edit("gfx950/copy.cuh", "global_load_lds_dwordx4", "global_load_lds_dword")
