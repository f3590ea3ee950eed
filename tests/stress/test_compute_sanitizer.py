"""Runs every family of GPU kernels under NVIDIA's compute-sanitizer."""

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

import pytest

from support.gpu import kernel_families
from support.gpu.header_edits import (
    EVERY_LANE_RELEASES,
    FOR_RACECHECK,
    SANITIZER_FAULTS,
    STAGES_RELEASED_TOO_SOON,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit"),
    pytest.mark.filterwarnings("always:compute-sanitizer crashed"),
]

FOUND_ERRORS, PATIENCE, ATTEMPTS = 77, 900, 3
FAMILIES_PER_PROCESS = 10
HUNG = f"a wait of {PATIENCE} s"
A_REPORT = re.compile(r"^=========(?! COMPUTE-SANITIZER$)", re.MULTILINE)
WITH_EDITS = """
import json, runpy, sys
from jax_blockscale.backends.cuda import compiler
from support.gpu.header_edits import Edit, edited_for_nvrtc
compiler._OPTIONS += ("--generate-line-info",)
compiler._headers().update(edited_for_nvrtc(map(Edit._make, json.loads(sys.argv.pop(1)))))
runpy.run_module("support.gpu.kernel_families", run_name="__main__")
"""


def sanitized(tool, edits, backend, names):
    """Returns the tool's exit code and output for those families. It prints a summary unless it crashes itself."""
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
    for backend, tool in itertools.product(("sm90", "sm80", "sm100", "sm120"), SANITIZER_FAULTS):
        if (backend, tool) == ("sm100", "racecheck"):
            continue  # the simulator of its tensor core keeps order by means that racecheck cannot see
        names, marks = list(kernel_families.FAMILIES[backend]), kernel_families.MARKS[backend]
        for start in range(0, len(names), FAMILIES_PER_PROCESS):
            batch = names[start : start + FAMILIES_PER_PROCESS]
            yield pytest.param(tool, backend, batch, marks=marks, id=f"{tool}-{backend}-{batch[0]}")


@pytest.mark.parametrize(("tool", "backend", "names"), list(batches()))
def test_no_errors(tool, backend, names):
    code, output = sanitized(tool, FOR_RACECHECK if tool == "racecheck" else [], backend, names)
    assert (code, re.findall(r"^ran (\w+)", output, re.MULTILINE)) == (0, names), output


@pytest.mark.parametrize("tool", SANITIZER_FAULTS)
def test_the_tool_finds_a_fault(tool):
    code, output = sanitized(tool, [SANITIZER_FAULTS[tool]], "sm80", ["nvfp4_across"])
    assert code != 0, output
    assert re.search(r"SUMMARY: [1-9]", output), output
    assert "jbs_quantize" in output


@pytest.mark.hopper
def test_racecheck_finds_a_stage_released_too_soon_on_sm90():
    edits = [*EVERY_LANE_RELEASES, *STAGES_RELEASED_TOO_SOON]
    code, output = sanitized("racecheck", edits, "sm90", ["transposed_result"])
    assert code != 0, output
    assert "Race reported" in output, output
