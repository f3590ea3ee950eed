"""This package has the parts of the GPU back ends that do not depend on the vendor.

A GPU kernel is a few lines of generated C++ that instantiate the templates in cc/kernels. It is compiled while JAX
lowers, and carried in the custom call. Start at `kernel.py`, which describes one, and then `launch.py`, which emits the
call. `backend.py` implements the operations whose kernels are portable. The code says "block" for a thread block, or
CTA, as CUDA does.
"""
