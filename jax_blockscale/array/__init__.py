"""This package defines `QuantizedArray`, its two storage forms, and the operations that need no requantizing.

An array is a view (view.py) of matrices that are stored as `[..., rows, length]`, with the blocks along the length. For
a weight, the rows are N and the length is K. The *packed* form (packed.py) is what checkpoints hold. The *prepared*
form (prepared.py, bit_layouts.py) is the same values, repacked into tiles that the kernels read. An array may also
store its columns in another order (reordered.py), which no kernel sees.

Start reading at quantized.py. storage.py is the interface that the rest of the package uses.
"""

from jax_blockscale.array import view_indexing  # noqa: F401  (it completes `QuantizedArray.__getitem__`)
