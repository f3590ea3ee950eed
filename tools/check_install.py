"""Checks an installed package: it runs a fused matmul against float64, and compiles one for sm90.

It needs the extra `nvrtc`, and no GPU.
"""

import pathlib
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs


def layer(x: jax.Array, w: jbs.QuantizedArray, residual: jax.Array) -> jax.Array:
    return jbs.matmul(x, w, epilogue=lambda y: jax.nn.relu(y) + residual, out_dtype=jnp.float32)


def main() -> None:
    folder = pathlib.Path(jbs.__file__).resolve().parent
    if folder.parent != pathlib.Path(sysconfig.get_path("platlib")).resolve():
        raise SystemExit(f"{folder} is not the installed package")

    rng = np.random.default_rng(0)
    x, residual = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in ((16, 256), (16, 200)))
    # MXFP4 holds these exactly, so the expected result owes nothing to the package.
    kernel = rng.choice([-6, -3, -0.5, 0, 1, 1.5, 4], (256, 200))
    w = jbs.prepare(jbs.quantize(jnp.asarray(kernel, jnp.bfloat16), "mxfp4", axis=0))
    wide = x.astype(np.float64)
    expected = np.maximum(wide @ kernel, 0) + residual.astype(np.float64)
    error = np.abs(np.asarray(jax.jit(layer)(x, w, residual), np.float64) - expected)
    if not (error <= 2.0**-14 * np.abs(wide) @ np.abs(kernel)).all():
        raise SystemExit(f"the matmul is wrong, by up to {error.max()}")

    # Compiling takes the kernel headers that the wheel ships.
    reports = jbs.explain(layer, x, w, residual, target="sm90")
    if not any(report.implementation == "sm90" and report.fused for report in reports):
        raise SystemExit(f"no fused kernel for sm90:\n{reports}")
    print(f"{folder} multiplies, and compiles for sm90")


if __name__ == "__main__":
    main()
