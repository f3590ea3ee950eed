"""Every family of GPU kernels under NVIDIA's compute-sanitizer."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from typing import NamedTuple

import pytest

from support.gpu import kernel_families

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit"),
    pytest.mark.filterwarnings("always:compute-sanitizer crashed"),
]

FOUND_ERRORS, PATIENCE, ATTEMPTS = 77, 900, 3
FAMILIES_A_PROCESS = 10
HUNG = f"a wait of {PATIENCE} s"
A_REPORT = re.compile(r"^=========(?! COMPUTE-SANITIZER$)", re.MULTILINE)


class Edit(NamedTuple):
    header: str
    old: str
    new: str


# Each tool must report an edit that breaks a kernel.
FAULTS = {
    "memcheck": Edit("common/quantize/quantize.cuh", "row >= m.rows || start", "start"),
    "racecheck": Edit("common/quantize/quantize.cuh", "    __syncthreads();\n\n", ""),
    "synccheck": Edit("common/quantize/quantize.cuh", "__syncthreads();\n\n", "if (threadIdx.x != 5) __syncthreads();"),
}
# The race checker does not carry the order of a __syncwarp() on through the arrival of one lane.
EVERY_LANE_RELEASES = [
    Edit("common/pipeline/tma_pipeline.cuh", "consumer_warps * kBlocks", "consumer_warps * kBlocks * 32"),
    Edit("common/pipeline/tma_pipeline.cuh", "exists && threadIdx.x % 32 < kBlocks", "exists"),
    Edit(
        "common/pipeline/tma_pipeline.cuh",
        "empty.arrive_in_if(arrives, threadIdx.x % kBlocks)",
        "static_for<kBlocks>([&](int rank) { empty.arrive_in_if(arrives, rank); })",
    ),
]
# Nor does it honour a __syncthreads() that warps reach after different numbers of named barriers.
TEAMS_TAKE_EQUAL_STEPS = Edit(
    "sm80/matmul/loader.cuh", "ceil_div(max(tiles_left_, 0), C.block_k_tiles())", "work.end_step - work.first_step"
)
WITH_EDITS = """
import json, runpy, sys
from jax_blockscale.backends.cuda import compiler
compiler._OPTIONS += ("--generate-line-info",)
for edit in json.loads(sys.argv.pop(1)):
    header, old, new = map(str.encode, edit)
    assert compiler._headers()[header].count(old) == 1, edit
    compiler._headers()[header] = compiler._headers()[header].replace(old, new)
runpy.run_module("support.gpu.kernel_families", run_name="__main__")
"""


def sanitized(tool, edits, backend, names):
    """The exit code and output of those families. The tool sums up whatever they do, unless it crashes itself."""
    for _ in range(ATTEMPTS):
        code, output = run_tool(tool, edits, backend, names)
        if "SUMMARY" in output:
            return code, output
        if code == HUNG or A_REPORT.search(output):
            break
        warnings.warn(f"compute-sanitizer crashed with {code} and no report", stacklevel=1)
    pytest.fail(f"compute-sanitizer ended with {code}, and no verdict:\n{output}")


def run_tool(tool, edits, backend, names):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", str(FOUND_ERRORS), "--kernel-name", "kns=jbs_"]
    command += ["--report-api-errors", "no", "--show-backtrace", "device", "--print-limit", "10"]
    command += [sys.executable, "-c", WITH_EDITS, json.dumps(edits), backend, *names]
    # With XLA's pool, or its "platform" allocator, the tool cannot see where a buffer ends.
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    # Python can outlive a tool that has crashed, and would hold a pipe open.
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            code = process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            code = HUNG
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return code, output.read()


def batches():
    for backend, tool in itertools.product(("sm90", "sm80", "sm100", "sm120"), FAULTS):
        if (backend, tool) == ("sm100", "racecheck"):
            continue  # the simulator of its tensor core keeps order by means that the checker cannot see
        names, label = list(kernel_families.FAMILIES[backend]), "sm100_on_sm90" if backend == "sm100" else backend
        for start in range(0, len(names), FAMILIES_A_PROCESS):
            batch = names[start : start + FAMILIES_A_PROCESS]
            yield pytest.param(tool, backend, batch, id=f"{tool}-{label}-{batch[0]}")


@pytest.mark.parametrize(("tool", "backend", "names"), list(batches()))
def test_no_errors(tool, backend, names):
    edits = [*EVERY_LANE_RELEASES, TEAMS_TAKE_EQUAL_STEPS] if tool == "racecheck" else []
    code, output = sanitized(tool, edits, backend, names)
    assert (code, re.findall(r"^ran (\w+)", output, re.MULTILINE)) == (0, names), output


@pytest.mark.parametrize("tool", FAULTS)
def test_the_tool_finds_a_fault(tool):
    code, output = sanitized(tool, [FAULTS[tool]], "sm80", ["nvfp4_across"])
    assert code != 0, output
    assert re.search(r"SUMMARY: [1-9]", output), output
    assert "jbs_quantize" in output


def test_the_race_checker_finds_a_stage_released_too_soon_on_sm90():
    early = Edit(
        "sm90/matmul/mainloop_bf16.cuh", "pipeline.acquire();", "pipeline.acquire(); pipeline.release_current();"
    )
    never_again = Edit("sm90/matmul/mainloop_bf16.cuh", "step != work.first_step", "false")
    nor_at_the_end = Edit("sm90/matmul/mainloop_bf16.cuh", "\n    pipeline.release_current();\n  }", "}")
    edits = [*EVERY_LANE_RELEASES, early, never_again, nor_at_the_end]
    code, output = sanitized("racecheck", edits, "sm90", ["transposed_result"])
    assert code != 0, output
    assert "Race reported" in output, output
