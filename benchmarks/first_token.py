"""Times the first tokens of Llama-3-8B in MXFP4 in a new process: with empty caches, and then with those it left.

It writes first_token.json and first_token.md.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.harness import report

PROMPT, LONGER, NEXT_BUCKET = 20, 21, 200


def timed_process() -> None:
    """Prints the times of one process, as JSON."""
    import jax

    from benchmarks.workloads import model_configs
    from jax_blockscale import models

    model = jax.block_until_ready(models.from_config(model_configs.LLAMA_3_8B, format="mxfp4"))

    def arrivals(length: int) -> list[float]:
        began = time.perf_counter()
        return [time.perf_counter() - began for _ in model.stream(range(length))]

    first, longer, next_bucket = map(arrivals, (PROMPT, LONGER, NEXT_BUCKET))
    times = {"first": first[0], "second": first[1], "longer": longer[0], "next_bucket": next_bucket[0]}
    rate = (len(longer) - 1) / (longer[-1] - longer[0])
    print(json.dumps({"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "rate": rate, **times}))


def run(kernels: str, programs: str) -> dict[str, Any]:
    """Runs a process with these folders for its caches, which are set as `jax-blockscale generate` sets them."""
    caches = {
        "JAX_BLOCKSCALE_CACHE_DIR": kernels,
        "JAX_COMPILATION_CACHE_DIR": programs,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", "from benchmarks.first_token import timed_process; timed_process()"]
    print(times := json.loads(subprocess.check_output(command, env=os.environ | caches)), flush=True)
    return dict(times)


def page(results: dict[str, dict[str, Any]]) -> str:
    cold = results["none"]
    head = "caches", "first token", "second token", f"then {LONGER} tokens", f"then {NEXT_BUCKET} tokens"
    rows = (
        [caches, *(f"{times[key]:.2f}" for key in ("first", "second", "longer", "next_bucket"))]
        for caches, times in results.items()
    )
    return f"""\
# The first token

{cold["gpu"]}, jax {cold["jax"]}. Written by `python -m benchmarks.first_token`; see [the method](README.md#models).
These are the seconds from a call of `stream` with a prompt of {PROMPT} tokens, for Llama-3-8B in MXFP4, and
then to the first token of other prompts.

{report.table(head, rows)}

Once compiled, `stream` gave {cold["rate"]:.0f} tokens a second.
"""


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        kernels, programs, empty = (os.path.join(folder, name) for name in ("kernels", "programs", "empty"))
        results = {
            "none": run(kernels, programs),
            "our kernels'": run(kernels, empty),
            "JAX's too": run(kernels, programs),
        }
    report.save(out, "first_token", results, page(results))


if __name__ == "__main__":
    main()
