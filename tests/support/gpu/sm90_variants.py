"""Lists the Hopper matmul kernels that tests build and run."""

import dataclasses
from typing import NamedTuple

import jax_blockscale as jbs
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.matmul import candidates
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.formats import Format
from support.oracles import oracle


class Pair(NamedTuple):
    """A `Pair` is a matmul's operand types as a caller gives them. It makes such operands, and lists their kernels."""

    x_type: str  # the activations' dtype or format
    format: str  # the weight's format

    def __str__(self):
        return f"{self.x_type}-{self.format}"

    @property
    def x_format(self):
        return self.x_type if self.x_type in oracle.FORMATS else None

    @property
    def formats(self):
        if self.x_format:
            return OperandFormats(Format(self.format), Format(self.x_format))
        return OperandFormats(Format(self.format), terms=1 if self.x_type == "bfloat16" else 2)

    def activations(self, x):
        return jbs.quantize(x, self.x_format) if self.x_format else x.astype(self.x_type)

    def prepare(self, w):
        return jbs.prepare(w, input_format=self.x_format, target="sm90")

    @property
    def shapes(self):
        return candidates.shapes(self.formats)

    def schedules(self, shape):
        """Returns a config of `shape` for every scheduler and writer. The shapes rotate through the larger splits."""
        options = [{"split_k": split_k} for split_k in (1, 2, 3 + self.shapes.index(shape) % (MAX_SPLIT_K - 2))]
        if shape.warpgroups_k == 1:
            options += [{"persistent": True}, {"persistent": True, "tma_store": True}]
        if shape.wg_n_tiles == 2 and (self.formats.is_in_place or self.formats.is_integer):
            options += [
                {"persistent": True, "tma_store": True, "cluster_blocks": 2, "stores_chunks": chunks}
                for chunks in (True, False)
            ]
        return self._that_fit(dataclasses.replace(shape, **each) for each in options)

    @property
    def ragged_shapes(self):
        return [shape for shape in candidates.ragged_shapes(self.formats) if self.ragged_schedules(shape)]

    def ragged_schedules(self, shape):
        """Returns a split-K config of `shape`, if one fits, and then the unsplit one."""
        split_k = 2 + candidates.ragged_shapes(self.formats).index(shape) % (MAX_SPLIT_K - 1)
        return self._that_fit(candidates.ragged_schedules(shape, (split_k, 1)))

    def _that_fit(self, configs):
        staged = (candidates.with_stages(config, self.formats, Sm90.nominal_gpu.shared_bytes) for config in configs)
        return list(filter(None, staged))


class DgradPair(Pair):
    """A `DgradPair` is the dtype of a cotangent, and the format of the weight through which it flows back."""

    @property
    def formats(self):
        return dataclasses.replace(super().formats, is_dgrad=True)


DGRAD_PAIRS = [DgradPair(x_type, format) for x_type in ("bfloat16", "float32") for format in oracle.FORMATS]
FP4_PAIRS = [Pair("bfloat16", format) for format in oracle.FP4]
# One pair for each mainloop and decoder. MX activations share those of `fp8_row`, once their scales are folded.
PAIRS = list(
    {
        (pair.format, pair.formats.x_scaling, pair.formats.terms): pair
        for pair in (
            *(Pair(x_type, format) for x_type in ("bfloat16", "float32") for format in oracle.FORMATS),
            *map(Pair._make, oracle.FP8_PAIRS[::-1]),
        )
    }.values()
)
