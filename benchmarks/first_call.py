"""Times a first eager matmul in a new process: with an empty kernel cache, and then with the one it left."""

import os
import subprocess
import sys
import tempfile

_PROGRAM = """
import sys, time, jax, jax.numpy as jnp, jax_blockscale as jbs
x = jnp.ones((int(sys.argv[1]), 4096), jnp.bfloat16)
w = jax.block_until_ready(jbs.prepare(jbs.quantize(jnp.ones((4096, 4096)), "nvfp4")).T)
start = time.perf_counter()
jbs.matmul(x, w, implementation="sm90").block_until_ready()
print(time.perf_counter() - start)
"""


def seconds(m: int, cache: str) -> float:
    environment = os.environ | {"JAX_BLOCKSCALE_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", _PROGRAM, str(m)], env=environment))


def main() -> None:
    for m in (1, 8192):
        with tempfile.TemporaryDirectory() as cache:
            print(f"M = {m}: {seconds(m, cache):.2f} s, then {seconds(m, cache):.2f} s from the cache")


if __name__ == "__main__":
    main()
