"""Puts the parts in cc/kernels/sm120 into the `sm80` kernel."""

import jax.numpy as jnp

from jax_blockscale import formats
from jax_blockscale.backends.cuda.sm80.matmul import codegen as source
from jax_blockscale.backends.cuda.sm80.matmul.config import CODED_DEPTH
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.formats import SPECS, Spec

ELEMENTS = {
    formats.E2M1: "e2m1",
    formats.E2M3: "e2m3",
    formats.E3M2: "e3m2",
    formats.E4M3: "e4m3",
    formats.E5M2: "e5m2",
}


class Declarations(source.Declarations):
    backend = "sm120"

    def operand_types(self) -> tuple[str, str]:
        x, w = self._x_spec, SPECS[self._problem.format]
        kind = "kNvfp4" if x.has_tensor_scale else "kMxfp4" if self._operands.x_bits == 4 else "kBytes"
        x_codes, w_codes = (f"Kind::{kind}, Element::{ELEMENTS[spec.element]}" for spec in (x, w))
        return f"Unpacker<{w_codes}>", f"CodedRows<C, {x_codes}>"

    def activations(self, *rows: int) -> str:
        depth = round_up(self._problem.depth, CODED_DEPTH)
        codes = self._operand(jnp.uint8, *rows, depth * self._operands.x_bits // 8)
        scales = self._operand(jnp.uint8, *rows, self._x_spec.blocks(depth))
        token_scales = self._operand(jnp.float32, *rows) if self._x_spec.has_tensor_scale else "nullptr"
        return f"{codes}, {scales}, {token_scales}"

    @property
    def _x_spec(self) -> Spec:
        assert self._operands.x_format is not None
        return SPECS[self._operands.x_format]
