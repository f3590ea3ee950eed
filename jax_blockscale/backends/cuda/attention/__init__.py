"""This package plans attention on NVIDIA GPUs.

Start at `plan.py`, which chooses between the decode kernel (`decode.py`) and an architecture's flash kernel. `flash.py`
has what the flash kernels share, and `fp8.py` has the kernels that come before them with `compute="fp8"`.
`wide.py` has the kernels for heads of 512 and latent keys, and `ragged.py` plans a step of `ragged_paged_attention`.
`backward.py` plans the gradient, and `backward_inputs.py` has the parts of it that are plain JAX.
"""
