"""The Hopper kernels that tests build and run."""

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
    """A dtype or format of activations, and a format of weights."""

    x: str
    w: str

    def __str__(self):
        return f"{self.x}-{self.w}"

    @property
    def input_format(self):
        return self.x if self.x in oracle.FORMATS else None

    @property
    def loop(self):
        if self.input_format:
            return OperandFormats(Format(self.w), Format(self.x))
        return OperandFormats(Format(self.w), terms=1 if self.x == "bfloat16" else 2)

    @property
    def shapes(self):
        return candidates.shapes(self.loop)

    def activations(self, x):
        return jbs.quantize(x, self.x) if self.input_format else x.astype(self.x)

    def prepare(self, w):
        return jbs.prepare(w, input_format=self.input_format, target="sm90")

    def schedules(self, shape):
        """Every scheduler and writer for `shape`. The shapes take the larger splits in turn."""
        options = [{"split_k": split_k} for split_k in (1, 2, 3 + self.shapes.index(shape) % (MAX_SPLIT_K - 2))]
        if shape.warpgroups_k == 1:
            options += [{"persistent": True}, {"persistent": True, "tma_store": True}]
        if shape.wg_n_tiles == 2 and self.loop.is_in_place:
            options += [
                {"persistent": True, "tma_store": True, "cluster_blocks": 2, "stores_chunks": chunks}
                for chunks in (True, False)
            ]
        configs = (dataclasses.replace(shape, **each) for each in options)
        return list(
            filter(None, (candidates.with_stages(c, self.loop, Sm90.nominal_gpu.shared_bytes) for c in configs))
        )

    @property
    def ragged_shapes(self):
        return candidates.ragged_shapes(self.loop)

    def ragged_schedules(self, shape):
        """The last is unsplit."""
        configs = candidates.ragged_schedules(shape, (2 + self.ragged_shapes.index(shape) % (MAX_SPLIT_K - 1), 1))
        return list(
            filter(None, (candidates.with_stages(c, self.loop, Sm90.nominal_gpu.shared_bytes) for c in configs))
        )


FP4_PAIRS = [Pair("bfloat16", w) for w in oracle.FP4]
# One for each mainloop and decoder.
PAIRS = list(
    {
        pair.loop: pair
        for pair in (
            *(Pair(x, w) for x in ("bfloat16", "float32") for w in oracle.FORMATS),
            *map(Pair._make, oracle.FP8_PAIRS[::-1]),
        )
    }.values()
)
