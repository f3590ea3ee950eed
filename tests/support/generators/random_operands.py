"""Draws seeded sizes, arrays and layouts."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.oracles import oracle

DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]
TARGETS = [None, "reference", "cpu", "sm80", "sm90", "sm100", "sm120", "gfx950"]


class Draw:
    """A `Draw` makes the random choices of one case from a seed."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.spans_devices = self.chance(0.3)

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def size(self, most, least=0):
        """Returns a size that is often on or beside the edge of a block or a tile, and now and then the `least`."""
        edge = self.one(*(edge for edge in (2, 8, 16, 32, 64, 128, 256, 512) if edge < most)) + self.between(-1, 1)
        size = self.one(1, edge, edge, edge, *(self.between(1, most) for _ in range(3)))
        # XLA fails, or crashes, on a `shard_map` of empty arrays.
        return least if self.chance(0.04) and not self.spans_devices else max(size, least)

    def batch(self):
        return tuple(self.size(3) for _ in range(self.one(0, 0, 0, 1, 1, 2)))

    def broadcasting_to(self, shape):
        return tuple(self.one(size, size, 1) for size in shape[self.one(0, self.between(0, len(shape))) :])

    def format(self):
        return self.one(*oracle.FORMATS)

    def array(self, shape, kind, axis=-1):
        """Returns an array of `kind`, a dtype or a format. Its leaves are NumPy's, so slicing compiles nothing."""
        if kind in oracle.FORMATS:
            return on_host(oracle.random_quantized(self.rng, kind, shape, axis))
        return np.asarray(self.rng.standard_normal(shape), kind)

    def rearranged(self, q, input_format=None):
        """Returns `q`'s values by way of views, slices and joins, and perhaps prepared for any back end."""
        if not isinstance(q, jbs.QuantizedArray) or q.ndim < 2:
            return q
        for _ in range(self.one(0, 0, 1, 2)):
            q = self.one(self._sliced_and_joined, self._padded_and_sliced, self._pickled, self.prepared)(q)
        return jbs.prepare(q, input_format=input_format) if self.chance(0.5) else q

    def prepared(self, q):
        input_format = self.one(None, self.format())
        return jbs.prepare(q.mT, input_format=input_format, target=self.one(*TARGETS)).mT

    def _sliced_and_joined(self, q):
        axis = self.one(*(axis for axis in range(-q.ndim, 0) if axis != q.axis))
        split, rest = self.between(0, q.shape[axis]), [slice(None)] * (-1 - axis)
        return jbs.concatenate([q[..., :split, *rest], q[..., split:, *rest]], axis)

    def _padded_and_sliced(self, q):
        shape = list(q.shape)
        shape[-3 - q.axis] += self.size(70)
        return jbs.pad(q, shape)[..., : q.shape[-2], : q.shape[-1]]

    def _pickled(self, q):
        return pickle.loads(pickle.dumps(q))


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


def as_multiplied(x, input_format, is_ragged=False):
    """Returns x as `input_format` rounds it."""
    if input_format is None:
        return x
    tensor_scale = "row" if input_format == "nvfp4" else None
    format = "fp8_1x128" if is_ragged and input_format == "fp8_128x128" else input_format
    return jbs.quantize(x, format, tensor_scale=tensor_scale, implementation="reference")
