"""This package plans attention on NVIDIA GPUs.

Start at `plan.py`, which chooses between the decode kernel (`decode.py`) and an architecture's flash kernel. `flash.py`
has what the flash kernels share, and `fp8.py` has the kernels that come before them with `compute="fp8"`.
`ragged.py` plans a step of `ragged_paged_attention`, which uses both kinds of kernel.
`backward.py` plans the gradient, and `backward_inputs.py` has the parts of it that are plain JAX.
"""
